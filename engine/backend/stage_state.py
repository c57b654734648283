"""A rank's weights, fp32 masters and moments under their HF names, wherever DeepSpeed keeps them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from safetensors.torch import load, save
from torch import Tensor, nn

from pipetune.checkpoint.format.file_names import MASTER, optimizer_file
from pipetune.checkpoint.format.safetensors_writer import Content
from pipetune.engine import ds_internals
from pipetune.engine.optimizer import moment_names
from pipetune.engine.parallel.layout import Layout
from pipetune.general_util.distributed import Channel
from pipetune.general_util.errors import UserError
from pipetune.models.io.finite import check_finite, checked_cast
from pipetune.models.lora.peft_format import ADAPTER_WEIGHTS, under_pefts_names
from pipetune.models.source import ModelSource

DIVERGED = "The run has diverged. Set resume to an earlier checkpoint, and lower learning_rate."
TOO_NARROW = (
    "That is the source's dtype. The last checkpoint has the trained weights: write them in a wider one with "
    "`pipetune export CHECKPOINT FOLDER --dtype fp32`."
)


def layers_to_read(source: ModelSource, layout: Layout, rank: int) -> list[int]:
    """A stage's own layers and, for a tied head, the embedding."""
    layers = layout.layers(layout.grid.stage_of(rank))
    return sorted({0, *layers}) if source.tied and source.layer_count - 1 in layers else layers


class StageState:
    """A method that reads masters or moments is collective among the replicas of a stage."""

    def __init__(
        self,
        source: ModelSource,
        layout: Layout,
        rank: int,
        parameters: dict[str, nn.Parameter],
        dtype: torch.dtype,
        channel: Channel | None = None,
        base_checksum: str = "",
        base_layers: Sequence[str] = (),
    ) -> None:
        """An adapter needs `channel` and its base's checksums."""
        self._channel, self._base_checksum, self._base_layers = channel, base_checksum, base_layers
        self.source = source
        self.parameters = parameters
        adapter = source.adapter
        self.saved = {name: value for name, value in parameters.items() if not adapter or name in adapter.names}
        self.dtype = dtype
        self._rank = rank
        self._grid = layout.grid
        self._layers = layout.layers(layout.grid.stage_of(rank))

    def attach(self, wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._partitioned = wrapper is not optimizer
        self.moments = moment_names(optimizer)

    def set_weight(self, name: str, value: Tensor) -> None:
        """Sets the master too, from which the next step would otherwise restore the old weight."""
        parameter = self.parameters[name]
        with torch.no_grad():
            parameter.copy_(value)
        if self._partitioned and parameter.requires_grad:
            safe_set_full_fp32_param(parameter, value.float())

    def set_moment(self, name: str, moment: str, value: Tensor) -> None:
        parameter = self.parameters[name]
        if self._partitioned:
            safe_set_full_optimizer_state(parameter, value, moment)
        else:
            self._optimizer.state[parameter][moment].copy_(value)

    def checkpoint_files(self) -> Iterator[tuple[str, Content]]:
        """This rank's share of the layer and optimiser files. The tensors may be views of live ones."""
        kinds = ((MASTER,) if self.dtype != torch.float32 else ()) + self.moments
        for layer in self._layers:
            names, file = self.source.trained_shapes(layer), self.source.checkpoint_file(layer)
            trained = [name for name in names if self.parameters[name].requires_grad]
            state = {f"{name}.{kind}": self._whole(layer, name, kind) for name in trained for kind in kinds}
            if names and self._writes(layer):
                yield file, {name: self.parameters[name].detach() for name in names}
                if state:
                    yield optimizer_file(file), state

    def side_files(self) -> dict[str, bytes]:
        """A checkpoint's files beside its tensors: config, index and tokenizer."""
        if self.source.adapter:
            return self.source.adapter_side_files(self._base_checksum, by_layer=True, base_layers=self._base_layers)
        return self.source.side_files(self.dtype)

    def final_files(self) -> Iterator[tuple[str, Content]]:
        """This rank's share of the trained model, in the source's dtype, or of the adapter, in fp32.

        A weight that is not finite there is refused at the end, since other ranks wait in the collectives until then.
        """
        refusals: list[UserError] = []
        for file in self._final_adapter(refusals) if self.source.adapter else self._final_model(refusals):
            if not refusals:
                yield file
        if refusals:
            raise UserError(f"final/ was not written. {refusals[0]}")

    def _final_model(self, refusals: list[UserError]) -> Iterator[tuple[str, Content]]:
        dtype = self.source.dtype
        for layer in self._layers:
            weights = {name: self._final_weight(layer, name, dtype, refusals) for name in self.source.shapes(layer)}
            if self._writes(layer):
                yield self.source.layer_file(layer), weights
        if self._rank == 0:
            yield from self.source.side_files(dtype).items()

    def _final_adapter(self, refusals: list[UserError]) -> Iterator[tuple[str, Content]]:
        """peft reads a single file, so rank 0 collects it."""
        assert self._channel
        tensors = {}
        for layer in self._layers:
            for name in self.source.trained_shapes(layer):
                weight = self._final_weight(layer, name, torch.float32, refusals)
                if self._writes(layer):
                    tensors[name] = weight.to("cpu", copy=True)
        if self._rank:
            self._channel.send(save(tensors), 0)
            return
        for rank in range(1, self._channel.size):
            tensors |= load(bytes(self._channel.receive(rank)))
        yield ADAPTER_WEIGHTS, under_pefts_names(tensors, self.source.tied)
        yield from self.source.adapter_side_files(self._base_checksum, False, self._base_layers).items()

    def _writes(self, layer: int) -> bool:
        return layer % self._grid.replicas == self._grid.replica_of(self._rank)

    def _whole(self, layer: int, name: str, kind: str) -> Tensor:
        """A master or moment, gathered from ZeRO's shards to the CPU. It is empty where another replica writes it."""
        parameter = self.parameters[name]
        if not self._partitioned:
            return self._optimizer.state[parameter][kind]
        if self._grid.replicas == 1:
            return ds_internals.own_fragment(parameter, None if kind == MASTER else kind).view_as(parameter)
        if kind == MASTER:
            gathered = safe_get_full_fp32_param(parameter)
        else:
            gathered = safe_get_full_optimizer_state(parameter, kind)
        return gathered.cpu() if self._writes(layer) else torch.empty(0)

    def _final_weight(self, layer: int, name: str, dtype: torch.dtype, refusals: list[UserError]) -> Tensor:
        weight = self._exact_weight(layer, name, dtype)
        try:
            return checked_cast(check_finite(weight, name, DIVERGED), dtype, name, TOO_NARROW)
        except UserError as refusal:
            refusals.append(refusal)
            return weight

    def _exact_weight(self, layer: int, name: str, dtype: torch.dtype) -> Tensor:
        """The weight from which `dtype` is rounded best."""
        live = self.parameters[name].detach()
        if self.dtype in (torch.float32, dtype):
            return live
        if self.parameters[name].requires_grad:
            return self._whole(layer, name, MASTER)
        original = self.source.read(name)  # a frozen weight has no master, and should not come back rounded
        return original if torch.equal(original.to(live), live) else live
