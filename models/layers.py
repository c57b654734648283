"""The three kinds of pipeline layer, around transformers' own modules.

A micro-batch is one flat run of examples with no padding. Layers pass on `(hidden [tokens, width], positions)`.
Positions restart at 0, so they also mark the examples' boundaries.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipetune.models.arch.families import family_of
from pipetune.models.attention.packed import Boundaries, Kernel
from pipetune.models.kernels.elementwise import Kernels
from pipetune.models.kernels.patching import with_kernel

LayerIO = tuple[Tensor, Tensor]


class BlockArguments:
    """What all blocks of a stage need besides the hidden state, worked out once for each micro-batch.

    This is no module, so that nothing casts the rotary frequencies to 16 bits.
    """

    def __init__(self, model_config: Any, kernel: Kernel, device: torch.device, kernels: Kernels | None = None) -> None:
        family = family_of(model_config)
        self._rotary = family.part("RotaryEmbedding")(model_config).to(device)
        self._kernel, self._kernels = kernel, kernels if "rotate" in family.like_llama else None
        self._positions: Tensor | None = None
        self._boundaries: Boundaries | None = None
        self._tables: dict[tuple[str, ...], LayerIO] = {}
        self._announced: tuple[Tensor, Boundaries] | None = None

    def announce(self, positions: Tensor, boundaries: Boundaries) -> None:
        """Spares reading these positions, for which the host would wait until a GPU has caught up."""
        self._announced = positions, boundaries

    def __call__(self, hidden: Tensor, positions: Tensor, *rope_kind: str) -> dict[str, Any]:
        """`rope_kind` is the layer's type, in a family whose RoPE depends on it."""
        if positions is not self._positions:
            known = self._announced[1] if self._announced and self._announced[0] is positions else None
            self._positions, self._tables = positions, {}
            self._boundaries = known or Boundaries.from_positions(positions)
        if rope_kind not in self._tables:
            tables = self._rotary(hidden, positions.unsqueeze(0), *rope_kind)
            self._tables[rope_kind] = with_kernel(tables, self._kernels) if self._kernels else tables
        return {"position_embeddings": self._tables[rope_kind], "boundaries": self._boundaries, "kernel": self._kernel}


class Embedding(nn.Module):
    def __init__(self, model_config: Any) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(model_config.vocab_size, model_config.hidden_size, model_config.pad_token_id)
        self.scale = model_config.hidden_size**0.5 if family_of(model_config).scales_embedding else None

    def stored_name(self, name: str) -> str:
        return f"model.{name}"

    def forward(self, inputs: LayerIO) -> LayerIO:
        input_ids, positions = inputs
        hidden = self.embed_tokens(input_ids)
        if self.scale:  # transformers rounds the factor to the weights' format
            hidden = hidden * torch.tensor(self.scale, device="cpu").to(hidden.dtype).item()
        return hidden, positions


class Block(nn.Module):
    def __init__(self, model_config: Any, index: int, arguments: BlockArguments, recompute: bool) -> None:
        super().__init__()
        family = family_of(model_config)
        self.decoder = family.part("DecoderLayer")(model_config, index)
        self.rope_kind = (model_config.layer_types[index],) if family.rope_by_layer_type else ()
        self.index = index
        self.arguments = arguments
        self.recompute = recompute

    def stored_name(self, name: str) -> str:
        return f"model.layers.{self.index}.{name.removeprefix('decoder.')}"

    def forward(self, inputs: LayerIO) -> LayerIO:
        hidden, positions = inputs
        arguments = self.arguments(hidden, positions, *self.rope_kind)
        if self.recompute and torch.is_grad_enabled():
            # The reentrant kind gives no gradients behind a frozen embedding.
            output = checkpoint(self.decoder, hidden.unsqueeze(0), use_reentrant=False, **arguments)
        else:
            output = self.decoder(hidden.unsqueeze(0), **arguments)
        return output.squeeze(0), positions


class Head(nn.Module):
    """The final norm. The head's weight goes to the loss, which alone knows the tokens that need logits."""

    def __init__(self, model_config: Any) -> None:
        super().__init__()
        self.norm = family_of(model_config).part("RMSNorm")(model_config.hidden_size, eps=model_config.rms_norm_eps)
        self.lm_head = nn.Linear(model_config.hidden_size, model_config.vocab_size, bias=False)

    def stored_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.{name}"

    def forward(self, inputs: LayerIO) -> LayerIO:
        weight = self.lm_head.weight
        # A view, since DeepSpeed hooks every output, and hooks on a parameter would pile up.
        return self.norm(inputs[0]), weight.view_as(weight)
