"""Cutting the layers into stages of equal arithmetic cost."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from pipetune.models.arch.param_names import EMBEDDING, HEAD, Shape

from .source import ModelSource

Load = Callable[[int, int], tuple[float, ...]]
"""(stage, its number of blocks) -> what the cut keeps as low as it can on the worst stage."""


@dataclass(frozen=True)
class Costs:
    """Of a forward and backward pass over some data: operations, or seconds. The embedding is a look-up, and free."""

    block: float
    head: float
    blocks: int
    recomputes: bool = False  # `block` has a second forward pass in it
    matrix_share: float = 1.0  # of a block's forward pass, the products with its weights
    frozen_share: float = 0.0  # and those of them whose weights get no gradient

    @classmethod
    def of(
        cls, source: ModelSource, tokens: float, supervised: float, squared_lengths: float, recompute: bool
    ) -> "Costs":
        model = source.config
        blocks, trained = source.layer_count - 2, source.trained_shapes
        # An adapter may differ from block to block, but hardly in cost.
        some = range(1, blocks + 1) if source.adapter else [1]
        matrices = sum(_matrices(source.shapes(layer) | trained(layer)) for layer in some) / len(some)
        frozen = matrices - sum(_matrices(trained(layer)) for layer in some) / len(some)
        head_trains = not source.adapter or (EMBEDDING if source.tied else HEAD) in source.adapter.full
        # Causal attention makes two products over half of each example's square.
        forward = 2 * matrices * tokens + 2 * model.num_attention_heads * model.head_dim * squared_lengths
        return cls(
            block=forward * (4 if recompute else 3) - 2 * frozen * tokens,
            head=(6 if head_trains else 4) * model.vocab_size * model.hidden_size * supervised,
            blocks=blocks,
            recomputes=recompute,
            matrix_share=2 * matrices * tokens / forward if forward else 1.0,
            frozen_share=2 * frozen * tokens / forward if forward else 0.0,
        )

    @property
    def forward(self) -> float:
        """Of a block."""
        return self.block / (3 + self.recomputes - self.frozen_share)

    def of_passes(self, layer: int, recomputed: bool) -> tuple[float, float, float]:
        """Forward, backward, and the weight gradients that may wait."""
        if layer == 0:
            return 0.0, 0.0, 0.0
        if layer > self.blocks:  # the loss takes its gradients as it goes
            return self.head, 0.0, 0.0
        forward = self.forward
        if recomputed:  # waiting would keep the activations that recomputing is meant to spare
            return forward, (3 - self.frozen_share) * forward, 0.0
        return forward, (2 - self.matrix_share) * forward, (self.matrix_share - self.frozen_share) * forward

    def of_layers(self, layers: list[int]) -> float:
        return sum(self.head if layer > self.blocks else self.block for layer in layers if layer > 0)


def _matrices(shapes: dict[str, Shape]) -> int:
    return sum(math.prod(shape) for shape in shapes.values() if len(shape) == 2)


def straight_partition(costs: Costs, stages: int, load: Load | None = None) -> list[int]:
    """The number of layers on each stage."""
    ends = [(stage == 0) + (stage == stages - 1) for stage in range(stages)]
    blocks = _deal_blocks(costs, least=[0 if end else 1 for end in ends], head_stage=stages - 1, load=load)
    return [count + end for count, end in zip(blocks, ends, strict=True)]


def v_partition(costs: Costs, stages: int, load: Load | None = None) -> list[int]:
    """The number of layers in each of 2 x stages chunks. A stage has one on the way out and one on the way back."""
    blocks = _deal_blocks(costs, least=[0] + [2] * (stages - 1), head_stage=0, load=load)
    return v_chunks(blocks, min(blocks[0], round((blocks[0] + costs.head / costs.block) / 2)))


def v_chunks(blocks: list[int], first: int, odd_ones_out: bool = True) -> list[int]:
    """The chunks of stages with so many blocks. Stage 0 has `first` on the way out, and the others half."""
    outward = [first, *((count + odd_ones_out) // 2 for count in blocks[1:])]
    back = [count - out for count, out in zip(blocks, outward, strict=True)]
    outward[0] += 1
    back[0] += 1
    return outward + back[::-1]


def _deal_blocks(costs: Costs, least: list[int], head_stage: int, load: Load | None) -> list[int]:
    """Loads only grow, so giving each block to the stage that is then lightest minimises the heaviest."""

    def arithmetic(stage: int, count: int) -> tuple[float, ...]:
        return (count * costs.block + (costs.head if stage == head_stage else 0),)

    blocks, weigh = list(least), functools.cache(load or arithmetic)
    for _ in range(costs.blocks - sum(least)):
        # On a tie the later stage takes it: it holds fewer micro-batches at a time.
        blocks[min(reversed(range(len(blocks))), key=lambda stage: weigh(stage, blocks[stage] + 1))] += 1
    return blocks
