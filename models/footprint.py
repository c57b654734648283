"""How many elements a model's layers store, and how many they save for the backward pass."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from pipetune.models.arch.families import family_of
from pipetune.models.lora.adapter import DOWN

from .source import ModelSource


@dataclass(frozen=True)
class Footprint:
    """All counts are of elements, not bytes. Under tensor parallelism, parameters and vocabulary are one rank's."""

    parameters: tuple[int, ...]  # by layer; a tied head has only its norm
    trained: tuple[int, ...]  # by layer
    largest: int  # the size of the largest tensor that trains
    tied: bool
    vocabulary: int
    width: int  # the hidden size
    queries: int  # for a token, all heads together
    keys: int
    inner: int  # the MLP's intermediate size
    normed: int  # the inputs of a block's norms, for a token
    fused: tuple[str, ...]  # the element-wise operations that our kernels compute
    dropped: int  # the inputs of an adapter's dropouts in a block, for a token
    trained_tensors: tuple[tuple[int, ...], ...] = ()  # the size of each, by layer
    in_checkpoint: int = 0  # the parameters that train, on all ranks
    head_size: int = 1

    @classmethod
    def of(cls, source: ModelSource, tensor_parallel: int = 1) -> "Footprint":
        model, layers = source.config, source.layer_specs
        trained = tuple(tuple(spec.size_on_rank(tensor_parallel) for spec in specs if spec.trains) for specs in layers)
        queries, keys = model.num_attention_heads * model.head_dim, model.num_key_value_heads * model.head_dim
        norms = [spec.name for spec in layers[1] if spec.name.endswith("norm.weight")]
        adapted = max(sum(spec.shape[1] for spec in specs if spec.name.endswith(DOWN)) for specs in layers)
        return cls(
            parameters=tuple(sum(spec.size_on_rank(tensor_parallel) for spec in specs) for specs in layers),
            trained=tuple(map(sum, trained)),
            largest=max(size for sizes in trained for size in sizes),
            tied=source.tied,
            vocabulary=-(-model.vocab_size // tensor_parallel),
            width=model.hidden_size,
            queries=queries,
            keys=keys,
            inner=model.intermediate_size,
            normed=sum(
                queries if "q_norm" in name else keys if "k_norm" in name else model.hidden_size for name in norms
            ),
            fused=family_of(model).like_llama,
            dropped=adapted if source.adapter and source.adapter.dropout else 0,
            trained_tensors=trained,
            head_size=model.head_dim,
            in_checkpoint=sum(spec.size for specs in layers for spec in specs if spec.trains),
        )

    @property
    def head(self) -> int:
        """The head's layer number."""
        return len(self.parameters) - 1

    def stored(self, layers: Collection[int], only_trained: bool = False) -> int:
        """The parameters on a stage with these layers. Away from the embedding, a tied head has its own copy."""
        counts = self.trained if only_trained else self.parameters
        has_copy = self.tied and self.head in layers and 0 not in layers
        return sum(counts[layer] for layer in layers) + (counts[0] if has_copy else 0)

    @property
    def head_trains(self) -> bool:
        return self.trained[0 if self.tied else -1] >= self.vocabulary * self.width

    def saved(self, per_example_attention: bool, itemsize: int) -> int:
        """The activations that a block saves for each token. Deferred weight gradients keep no more than these."""
        unfused_norm = 2 * torch.float32.itemsize // itemsize  # two tensors in fp32
        norms = self.normed * (1 if "norm" in self.fused else unfused_norm)
        # The query, the output, the key and the value. Joining the examples' outputs copies them.
        attention = (3 if per_example_attention else 2) * self.queries + 2 * self.keys
        dropout = self.dropped + self.dropped // itemsize  # each copy has a mask of bytes
        mlp = (3 if "gate" in self.fused else 4) * self.inner  # gate, up, their product, and unfused the activation
        return norms + dropout + 2 * self.width + attention + mlp

    @property
    def transient(self) -> int:
        """The gradients that a block's backward pass holds at once, for each token."""
        return 3 * self.width + 3 * self.inner

    @property
    def traffic(self) -> int:
        """The elements that a block's element-wise kernels read and write for each token, forward and backward."""
        return 34 * self.width + 12 * (self.queries + self.keys) + 16 * self.inner
