"""The three kinds of pipeline layer, around transformers' own modules.

A micro-batch is one flat run of examples with no padding. Layers pass on `(hidden [tokens, width], positions)`.
Positions restart at 0, so they also mark the examples' boundaries. Under context parallelism both are those of
this rank's slice of the tokens. Under tensor parallelism `hidden` has only this rank's share of those.
"""

import copy
import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipetune.general_util.errors import UserError
from pipetune.models.arch.families import family_of, has_rope_by_layer_type, logit_scale
from pipetune.models.arch.outline import outline_of
from pipetune.models.attention.choice import is_too_wide
from pipetune.models.attention.packed import Boundaries, Kernel, per_example_sdpa
from pipetune.models.experts.balance import Balance
from pipetune.models.kernels.elementwise import Kernels
from pipetune.models.kernels.patching import with_kernel
from pipetune.models.kernels.recomputation import KeptAttention, Recompute, remaking_elementwise, runs_again
from pipetune.models.lora.linear import ParameterUpdate
from pipetune.models.parallel.group import ALONE, Group
from pipetune.models.parallel.tensor import gather_tokens, scatter_tokens
from pipetune.models.parallel.vocabulary import SplitVocabulary

from .narrowing import ATTENTION, MLP, Narrowing, NoAttention, attend_from_first_targets, parts_for_targets

LayerIO = tuple[Tensor, Tensor]


class BlockArguments:
    """What all blocks of a stage need besides the hidden state, worked out once for each micro-batch.

    This is no module, so that nothing casts the rotary frequencies to 16 bits.
    """

    def __init__(
        self,
        model_config: Any,
        kernel: Kernel,
        device: torch.device,
        kernels: Kernels | None = None,
        context: Group = ALONE,
    ) -> None:
        self._context = context
        family = family_of(model_config)
        self.outline = outline_of(model_config)
        self.balance = Balance()
        rotary = self.outline.rotary_class
        self._rotary = rotary(model_config).to(device) if rotary else None
        self._kernel, self._kernels = kernel, kernels if "rotate" in family.like_llama else None
        self._positions: Tensor | None = None
        self._boundaries: Boundaries | None = None
        self._tables: dict[tuple[str, ...], LayerIO] = {}
        self._announced: tuple[Tensor, Boundaries] | None = None

    def announce(self, positions: Tensor, boundaries: Boundaries | None) -> None:
        """Spares reading these positions, for which the host would wait until a GPU has caught up."""
        self._announced = (positions, boundaries) if boundaries else None

    def __call__(self, hidden: Tensor, positions: Tensor, *rope_kind: str) -> dict[str, Any]:
        """`rope_kind` is the layer's type, in a family whose RoPE depends on it."""
        if positions is not self._positions:
            self._positions, self._tables, self._boundaries = positions, {}, self._boundaries_of(positions)
        if self._rotary and rope_kind not in self._tables:
            tables = self._rotary(hidden, positions.unsqueeze(0), *rope_kind)
            self._tables[rope_kind] = with_kernel(tables, self._kernels) if self._kernels else tables
        return {
            "position_embeddings": self._tables.get(rope_kind),
            "position_ids": positions.unsqueeze(0),
            "boundaries": self._boundaries,
            "kernel": self._kernel,
            "context": self._context,
        }

    def _boundaries_of(self, positions: Tensor) -> Boundaries:
        if self._announced:
            announced, boundaries = self._announced
            if announced is positions or (
                (boundaries.slices or boundaries.paths) and torch.equal(announced, positions)
            ):
                return boundaries
            if boundaries.paths:
                raise UserError(
                    "A hook has changed the positions, which are those of shared prefixes. Set share_prefixes=false."
                )
            if boundaries.slices:
                raise UserError(
                    "A layer from get_layers has changed the positions. Under context_parallel a rank has only a slice "
                    "of them, so that cannot move the examples' boundaries. Remove one of the two."
                )
        return Boundaries.from_positions(positions)


class Embedding(nn.Module):
    def __init__(self, model_config: Any, tensor: Group = ALONE) -> None:
        super().__init__()
        self.vocabulary = SplitVocabulary(tensor, model_config.vocab_size)
        own, pad = self.vocabulary.own, model_config.pad_token_id
        pad_row = own.index(token) if pad is not None and (token := pad % model_config.vocab_size) in own else None
        self.embed_tokens = nn.Embedding(len(own), model_config.hidden_size, pad_row)
        self.scale = outline_of(model_config).embedding_scale

    def stored_name(self, name: str) -> str:
        return f"model.{name}"

    def forward(self, inputs: LayerIO) -> LayerIO:
        input_ids, positions = inputs
        if self.vocabulary.group.size == 1:
            hidden = self.embed_tokens(input_ids)
        else:
            rows, is_own = self.vocabulary.local(input_ids)
            hidden = scatter_tokens(self.embed_tokens(rows).masked_fill(~is_own, 0), self.vocabulary.group)
        if self.scale:  # transformers rounds the factor to the weights' format
            hidden = hidden * torch.tensor(self.scale, device="cpu").to(hidden.dtype).item()
        return hidden, positions


class Block(nn.Module):
    def __init__(
        self, model_config: Any, index: int, arguments: BlockArguments, recompute: Recompute, handed_on: float = 0.0
    ) -> None:
        """`handed_on` is the share of the tokens whose MLP runs on the next stage."""
        super().__init__()
        self.outline = arguments.outline.blocks[index]
        self.decoder = type(self.outline.module)(model_config, index)
        self.rope_kind = (model_config.layer_types[index],) if has_rope_by_layer_type(model_config) else ()
        self._takes = set(inspect.signature(type(self.decoder).forward).parameters)
        self._own_arguments: dict[str, Any] = {"attention_mask": None}
        if attention := self.outline.attention:
            self._own_arguments["masked_window"] = attention.window
            if is_too_wide(attention):
                self._own_arguments["kernel"] = per_example_sdpa
        self.index = index
        self.arguments = arguments
        self.recompute = recompute
        self.updates = nn.ModuleList()
        """LoRA on its experts or its router."""
        self.handed_on = handed_on
        self._narrowing: Narrowing | None = None

    def narrow(self) -> None:
        """For a block that is split, or else the last. Its modules must be the final ones."""
        self._narrowing = Narrowing(self.decoder, [MLP] if self.handed_on else parts_for_targets(self.outline))

    def stored_name(self, name: str) -> str:
        if name.startswith("updates."):
            owner, _, attribute = name.rpartition(".")
            update = self.get_submodule(owner)
            assert isinstance(update, ParameterUpdate)
            return update.stored_name(attribute)
        return f"model.layers.{self.index}.{name.removeprefix('decoder.')}"

    def forward(self, inputs: LayerIO) -> LayerIO:
        hidden, positions = inputs
        arguments = self.arguments(hidden, positions, *self.rope_kind) | self._own_arguments
        if "shared_kv_states" in self._takes:  # Some blocks leave their keys there, though no later one reads them.
            arguments["shared_kv_states"] = _Forgetful()
        rows, recompute = None, torch.is_grad_enabled() and self.recompute
        kept = KeptAttention(arguments["kernel"]) if recompute == "keep_attention" else None
        arguments["kernel"] = kept or arguments["kernel"]
        if self.handed_on:
            rows = torch.arange(self.own_tokens(len(hidden)), device=hidden.device)
        elif self._narrowing and (wanted := arguments["boundaries"].wanted):
            rows, arguments["kernel"] = wanted.rows, partial(attend_from_first_targets, arguments["kernel"])
        with (
            self.arguments.balance.counting(arguments["boundaries"].fillers) if self.outline.experts else nullcontext()
        ):
            output = self._run(hidden, rows, arguments, recompute)
        if kept:
            kept.end_first_pass()
        return output, positions

    def own_tokens(self, count: int) -> int:
        """Of so many tokens, those whose MLP runs on the block's own stage. transformers' modules need one."""
        return max(1, count - round(self.handed_on * count))

    def _run(self, hidden: Tensor, rows: Tensor | None, arguments: dict[str, Any], recompute: Recompute) -> Tensor:
        def decode(hidden: Tensor) -> Tensor:
            with self._narrowing.to(rows, len(hidden)) if self._narrowing else nullcontext():
                output = self.decoder(hidden.unsqueeze(0), **arguments)
            return (output[0] if isinstance(output, tuple) else output).squeeze(0)

        if runs_again(recompute):  # The reentrant kind gives no gradients behind a frozen embedding.
            return checkpoint(decode, hidden, use_reentrant=False)
        with remaking_elementwise() if recompute else nullcontext():
            return decode(hidden)


class BlockTail(Block):
    """The second part of a split block: a copy of its MLP and norms, for the tokens that it has handed on."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.decoder.set_submodule(ATTENTION, NoAttention())

    def forward(self, inputs: LayerIO) -> LayerIO:
        hidden, positions = inputs
        if (done := self.own_tokens(len(hidden))) == len(hidden):
            return inputs
        finished, rest = hidden.split([done, len(hidden) - done])
        rest = self._run(rest, None, {"position_embeddings": None}, torch.is_grad_enabled() and self.recompute)
        return torch.cat([finished, rest]), positions


class _Forgetful(dict):
    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class Head(nn.Module):
    """The final norm. The head's weight goes to the loss, which alone knows the tokens that need logits."""

    def __init__(self, model_config: Any, tensor: Group = ALONE) -> None:
        super().__init__()
        self.tensor = tensor
        rows = len(SplitVocabulary(tensor, model_config.vocab_size).own)
        self.norm = copy.deepcopy(outline_of(model_config).norm)
        self.scale = logit_scale(model_config)
        self.lm_head = nn.Linear(model_config.hidden_size, rows, bias=False)

    def stored_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.{name}"

    def forward(self, inputs: LayerIO) -> LayerIO:
        hidden, weight = self.norm(inputs[0]), self.lm_head.weight
        if self.scale != 1:  # This scales the logits, which are far more numbers.
            hidden = hidden * self.scale
        if self.tensor.size > 1:
            hidden = gather_tokens(hidden, self.tensor)
        # A view, since DeepSpeed hooks every output, and hooks on a parameter would pile up.
        return hidden, weight.view_as(weight)
