"""How many numbers a model's layers store, and keep for their backward pass."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from .source import ModelSource


@dataclass(frozen=True)
class Footprint:
    parameters: tuple[int, ...]  # of each layer; a tied head has only its norm
    largest: int  # of the tensors
    tied: bool
    vocabulary: int
    width: int
    queries: int  # all heads together
    keys: int
    inner: int

    @classmethod
    def of(cls, source: ModelSource) -> "Footprint":
        model = source.config
        sizes = [[math.prod(shape) for shape in source.shapes(layer).values()] for layer in range(source.layer_count)]
        return cls(
            parameters=tuple(map(sum, sizes)),
            largest=max(map(max, sizes)),
            tied=source.tied,
            vocabulary=model.vocab_size,
            width=model.hidden_size,
            queries=model.num_attention_heads * model.head_dim,
            keys=model.num_key_value_heads * model.head_dim,
            inner=model.intermediate_size,
        )

    @property
    def head(self) -> int:
        return len(self.parameters) - 1

    def stored(self, layers: Collection[int]) -> int:
        """A tied head on another stage than the embedding has a copy of it."""
        copy = self.tied and self.head in layers and 0 not in layers
        return sum(self.parameters[layer] for layer in layers) + copy * self.parameters[0]

    def saved(self, per_example_attention: bool) -> int:
        """By a block, for each token. The inputs and output gradients that waiting products keep are no more."""
        return 4 * self.width + (2 + per_example_attention) * self.queries + 2 * self.keys + 3 * self.inner

    @property
    def passing(self) -> int:
        """For each token, what a block's backward pass has in hand beside that."""
        return 3 * self.width + 3 * self.inner

    @property
    def traffic(self) -> int:
        """For each token, what a block's element-wise work reads and writes, forward and backward."""
        return 34 * self.width + 12 * (self.queries + self.keys) + 16 * self.inner
