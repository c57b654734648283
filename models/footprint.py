"""How many numbers a model's layers store, and keep for their backward pass."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from pipetune.models.arch.families import family_of
from pipetune.models.lora.adapter import DOWN

from .source import ModelSource


@dataclass(frozen=True)
class Footprint:
    parameters: tuple[int, ...]  # of each layer; a tied head has only its norm
    trained: tuple[int, ...]  # of those
    largest: int  # of the tensors that train
    tied: bool
    vocabulary: int
    width: int
    queries: int  # all heads together
    keys: int
    inner: int
    normed: int  # all that a block's norms take in, for a token
    fused: tuple[str, ...]
    dropped: int  # all that an adapter's dropout takes in, for a token in a block
    trained_tensors: tuple[tuple[int, ...], ...] = ()  # the size of each, by layer

    @classmethod
    def of(cls, source: ModelSource) -> "Footprint":
        model, layers = source.config, range(source.layer_count)
        sizes = [[math.prod(shape) for shape in (source.shapes(n) | source.trained_shapes(n)).values()] for n in layers]
        queries, keys = model.num_attention_heads * model.head_dim, model.num_key_value_heads * model.head_dim
        norms = [name for name in source.shapes(1) if name.endswith("norm.weight")]
        return cls(
            parameters=tuple(map(sum, sizes)),
            trained=tuple(sum(map(math.prod, source.trained_shapes(n).values())) for n in layers),
            largest=max(math.prod(shape) for n in layers for shape in source.trained_shapes(n).values()),
            tied=source.tied,
            vocabulary=model.vocab_size,
            width=model.hidden_size,
            queries=queries,
            keys=keys,
            inner=model.intermediate_size,
            normed=sum(
                queries if "q_norm" in name else keys if "k_norm" in name else model.hidden_size for name in norms
            ),
            fused=family_of(model).like_llama,
            dropped=max(_dropped(source, layer) for layer in layers),
            trained_tensors=tuple(tuple(map(math.prod, source.trained_shapes(n).values())) for n in layers),
        )

    @property
    def head(self) -> int:
        return len(self.parameters) - 1

    def stored(self, layers: Collection[int], only_trained: bool = False) -> int:
        """A tied head on another stage than the embedding has a copy of it."""
        copy = self.tied and self.head in layers and 0 not in layers
        counts = self.trained if only_trained else self.parameters
        return sum(counts[layer] for layer in layers) + copy * counts[0]

    @property
    def head_trains(self) -> bool:
        return self.trained[0 if self.tied else -1] >= self.vocabulary * self.width

    def saved(self, per_example_attention: bool, itemsize: int) -> int:
        """By a block, for each token. The inputs and output gradients that waiting products keep are no more."""
        norms = self.normed * (1 if "norm" in self.fused else 8 // itemsize)  # else two tensors in fp32
        attention = (2 + per_example_attention) * self.queries + 2 * self.keys
        dropout = self.dropped + self.dropped // itemsize  # each copy has a mask of bytes
        return norms + dropout + 2 * self.width + attention + (3 if "gate" in self.fused else 4) * self.inner

    @property
    def passing(self) -> int:
        """For each token, what a block's backward pass has in hand beside that."""
        return 3 * self.width + 3 * self.inner

    @property
    def traffic(self) -> int:
        """For each token, what a block's element-wise work reads and writes, forward and backward."""
        return 34 * self.width + 12 * (self.queries + self.keys) + 16 * self.inner


def _dropped(source: ModelSource, layer: int) -> int:
    if not (source.adapter and source.adapter.dropout):
        return 0
    return sum(shape[1] for name, shape in source.trained_shapes(layer).items() if name.endswith(DOWN))
