"""A model as a list of `LayerSpec`s, each of which reads only its own tensors when a stage builds it."""

import copy
from collections.abc import Callable, Container
from typing import Any

import torch
from deepspeed.pipe import LayerSpec
from torch import Tensor, nn

from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.general_util.hooks import load_hook
from pipetune.models.arch.param_names import EMBEDDING, HEAD
from pipetune.models.attention.packed import IMPLEMENTATION, Kernel
from pipetune.models.kernels.elementwise import Kernels, choose_kernels
from pipetune.models.kernels.matmul import speed_up_linears
from pipetune.models.kernels.patching import fuse
from pipetune.models.lora.linear import add_lora

from .layers import Block, BlockArguments, Embedding, Head
from .source import ModelSource


class ModelLayerSpec(LayerSpec):
    """Layer number `layer` of the model: 0 is the embedding, the last is the head."""

    def __init__(self, layer: int, fill: Callable[[Any], None], typename: type[nn.Module], *arguments: Any) -> None:
        super().__init__(typename, *arguments)
        self.layer = layer
        self.fill = fill
        self.changes: tuple[Callable[[nn.Module], nn.Module | None], ...] = ()

    def adapt(self, change: Callable[[nn.Module], nn.Module | None]) -> "ModelLayerSpec":
        """A spec whose module, once loaded, is passed to `change`, which alters it or returns one around it."""
        adapted = copy.copy(self)
        adapted.changes = (*self.changes, change)
        return adapted

    def build(self, log: bool = False) -> nn.Module:
        with torch.device("meta"):
            module = super().build(log)
        self.fill(module)
        for change in self.changes:
            changed = change(module)
            module = module if changed is None else changed
        return module


class ModelLayers:
    """Makes the specs, and keeps under their HF names the parameters of those that this rank builds."""

    def __init__(
        self,
        source: ModelSource,
        config: Config,
        kernel: Kernel,
        device: torch.device,
        read: Callable[[str], Tensor],
        recomputed: Container[int] = (),
        split: bool = False,
        elementwise: Kernels | None = None,
    ) -> None:
        """`recomputed` names layers to recompute where activation_checkpointing does not say all.

        With `split`, weight gradients are to wait, which they cannot do inside a compiled block. `elementwise` are
        kernels that have passed their trial.
        """
        self.parameters: dict[str, nn.Parameter] = {}
        self.model_config = source.config
        self.width: int = source.config.hidden_size
        self._tied, self._adapter = source.tied, source.adapter
        self._read = read
        self._device = device
        self._compile_whole = config.compile and not (split or config.liger)
        self._kernels = (
            None if self._compile_whole else elementwise or choose_kernels(config.liger, config.compile, device)
        )
        if config.compile:  # training, recomputing and evaluating each need their own variants of the same code
            torch.compiler.config.recompile_limit = 64

        model_config = copy.deepcopy(source.config)
        model_config._attn_implementation = IMPLEMENTATION
        self.block_arguments = shared = BlockArguments(model_config, kernel, device, self._kernels)
        recompute_all = config.activation_checkpointing is True
        last = source.layer_count - 1
        self.specs: list[Any] = [
            ModelLayerSpec(0, self._fill, Embedding, model_config),
            *(
                ModelLayerSpec(
                    layer, self._fill, Block, model_config, layer - 1, shared, recompute_all or layer in recomputed
                )
                for layer in range(1, last)
            ),
            ModelLayerSpec(last, self._fill, Head, model_config),
        ]
        self.has_users_code = bool(config.get_layers)
        if config.get_layers:
            self.specs = _checked(load_hook("get_layers", config.get_layers)(list(self.specs)), source.layer_count)

    def fuse(self, layer: Any) -> None:
        """Once it is built. Inside a user's wrapper, autograd may be used in ways that the kernels do not allow."""
        if self._kernels and type(layer) in (Block, Head):
            fuse(layer, self._kernels)

    def spec_edges(self, layer_edges: list[int]) -> list[int]:
        """Cuts between layers as cuts in `specs`, where a user's extra layer stays with the one before it."""
        places = {spec.layer: place for place, spec in enumerate(self.specs) if isinstance(spec, ModelLayerSpec)}
        return [0, *(places[layer] for layer in layer_edges[1:-1]), len(self.specs)]

    def _fill(self, module: Embedding | Block | Head) -> None:
        adapter = self._adapter
        for path, child in list(module.named_modules()):
            if adapter and isinstance(child, nn.Linear) and module.stored_name(path) in adapter.targets:
                add_lora(child, adapter)
        for path, _ in list(module.named_parameters()):
            name = module.stored_name(path)
            if self._tied and name == HEAD:
                name = EMBEDDING
            if name not in self.parameters:
                self.parameters[name] = nn.Parameter(
                    self._read(name).to(self._device), not adapter or name in adapter.names
                )
            owner, _, attribute = path.rpartition(".")
            module.get_submodule(owner).register_parameter(attribute, self.parameters[name])
        if self._compile_whole and isinstance(module, Block):
            module.decoder.compile(dynamic=True)
            module.compiled = True
        elif isinstance(module, Block):
            speed_up_linears(module)


def _checked(specs: Any, layer_count: int) -> list[Any]:
    is_list = isinstance(specs, list)
    if not is_list or [spec.layer for spec in specs if isinstance(spec, ModelLayerSpec)] != list(range(layer_count)):
        raise UserError(
            f"get_layers must return a list that has each of the {layer_count} layers it was given, in their order. "
            "Change one with layer.adapt(function)."
        )
    return specs
