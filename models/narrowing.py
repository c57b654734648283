"""Running parts of a block on only some of its tokens. For the others, those parts give zeros.

The last block needs its queries, output projection and MLP only for tokens with a target. Of the others, nothing reads
more than the keys and values.

A split block balances two stages more finely than whole blocks can. Its own stage runs the attention, and the MLP for
the first tokens. The others pass by on the residual path, and the next stage runs a copy of the MLP on them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from pipetune.general_util.config.schema import Config
from pipetune.models.arch.families import FAMILIES, family_of
from pipetune.models.arch.outline import BlockOutline
from pipetune.models.attention.packed import Boundaries
from pipetune.models.kernels.rows import put_rows, take_rows

from .source import ModelSource

MLP, ATTENTION = "mlp", "self_attn"


def why_not_narrowed(config: Config, source: ModelSource) -> str | None:
    """Why every part of a block must run on all tokens, if it must."""
    reasons = {
        "get_layers may read all of them": config.get_layers,
        "compile=true takes blocks whole": config.compile,
        "tensor_parallel gathers all of them": config.tensor_parallel > 1,
        f"{source.config.model_type} is no listed type": source.config.model_type not in FAMILIES,
        "the last block's router counts all of them": source.outline.blocks[-1].experts,
        "dropout would get other masks": source.outline.noisy_settings or (source.adapter and source.adapter.dropout),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def can_split(source: ModelSource, layer: int) -> bool:
    """Whether the block is attention and a dense MLP, each added to the residual. The last one is narrowed instead."""
    is_plain = 0 < layer < source.layer_count - 2 and not family_of(source.config).scales_blocks
    return is_plain and not (block := source.outline.blocks[layer - 1]).experts and block.attention is not None


def is_in_tail(name: str) -> bool:
    """Whether the second part of a split block has a copy of this parameter of the block."""
    return f".{ATTENTION}." not in name


def parts_for_targets(block: BlockOutline) -> list[str]:
    """The last block's modules that work token by token."""
    present = dict(block.module.named_modules())
    paths = [f"{ATTENTION}.q_proj", f"{ATTENTION}.o_proj", MLP]
    return [path for path in paths if path in present]


class Narrowing:
    """Hooks on some modules of a decoder layer, whose input and output are [1, tokens, width]."""

    def __init__(self, decoder: nn.Module, paths: list[str]) -> None:
        self._rows: Tensor | None = None
        self._count = 0
        for module in map(decoder.get_submodule, paths):
            module.register_forward_pre_hook(self._take)
            module.register_forward_hook(self._put)

    @contextmanager
    def to(self, rows: Tensor | None, count: int) -> Iterator[None]:
        self._rows, self._count = rows, count
        try:
            yield
        finally:
            self._rows = None

    def _take(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        return None if self._rows is None else (take_rows(inputs[0].squeeze(0), self._rows).unsqueeze(0),)

    def _put(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
        return None if self._rows is None else put_rows(output.squeeze(0), self._rows, self._count).unsqueeze(0)


def attend_from_first_targets(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, *others: Any
) -> Tensor:
    assert boundaries.wanted
    places = boundaries.wanted.queries
    return put_rows(kernel(take_rows(query, places), key, value, boundaries.wanted.ends, *others), places, len(query))


class NoAttention(nn.Module):
    """It takes the attention's place in the second part of a split block."""

    def forward(self, hidden_states: Tensor, **others: Any) -> tuple[Tensor, None]:
        return hidden_states.new_zeros(hidden_states.shape), None
