"""A model as a list of `LayerSpec`s, each of which reads only its own tensors when a stage builds it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from deepspeed.pipe import LayerSpec
from torch import Tensor, nn

from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.general_util.hooks import load_hook
from pipetune.models.arch.families import family_of
from pipetune.models.arch.param_spec import ParamSpec
from pipetune.models.arch.tensor_plan import config_of_rank, projection_styles
from pipetune.models.attention.linear import keep_examples_apart
from pipetune.models.attention.packed import IMPLEMENTATION, Kernel
from pipetune.models.experts.forward import ExpertsPass
from pipetune.models.kernels.compiled_linear import redirect_compiled_gradients
from pipetune.models.kernels.corrected import correct_weight
from pipetune.models.kernels.deferred_wgrad import WeightGradients
from pipetune.models.kernels.elementwise import Kernels, choose_kernels
from pipetune.models.kernels.forwards import replace_forward
from pipetune.models.kernels.linear import keep_no_weights, linear_forward, redirect_gradients
from pipetune.models.kernels.patching import fuse
from pipetune.models.kernels.recomputation import Recomputed, runs_again, setting_of
from pipetune.models.lora.linear import ParameterUpdate, with_lora
from pipetune.models.parallel.group import UNSPLIT, Groups
from pipetune.models.parallel.tensor import split_block
from pipetune.models.quantized.weight import QuantizedWeight

from .layers import Block, BlockArguments, BlockTail, Embedding, Head
from .narrowing import why_not_narrowed
from .source import ModelSource

Change = Callable[[nn.Module], nn.Module | None]


class Buffer(NamedTuple):
    stored: Tensor  # on the CPU and in its files' dtype, as it is saved again
    live: Tensor


class ModelLayerSpec(LayerSpec):
    """The spec of layer number `layer`: 0 is the embedding, and the last is the head."""

    def __init__(
        self, layer: int, complete: Callable[..., nn.Module], typename: type[nn.Module], *arguments: Any
    ) -> None:
        """`complete` takes the empty module and the user's changes, and returns the layer."""
        super().__init__(typename, *arguments)
        self.layer = layer
        self.complete = complete
        self.changes: tuple[Change, ...] = ()

    def adapt(self, change: Change) -> "ModelLayerSpec":
        """A spec whose module, once loaded, is passed to `change`, which alters it or returns one around it."""
        adapted = copy.copy(self)
        adapted.changes = (*self.changes, change)
        return adapted

    def build(self, log: bool = False) -> nn.Module:
        with torch.device("meta"):
            module = super().build(log)
        return self.complete(module, self.changes)


class ModelLayers:
    """Makes the specs, and keeps under their HF names the parameters of those that this rank builds."""

    def __init__(
        self,
        source: ModelSource,
        config: Config,
        kernel: Kernel,
        device: torch.device,
        read: Callable[[str], Tensor],
        recomputed: Recomputed = (),
        defers_wgrad: bool = False,
        elementwise: Kernels | None = None,
        groups: Groups = UNSPLIT,
        partition: Callable[[nn.Module], None] | None = None,
        dtype: torch.dtype | None = None,
        packs_linear_attention: bool = False,
        read_quantized: Callable[[str], QuantizedWeight] | None = None,
        handed_on: Mapping[int, float] | None = None,
    ) -> None:
        """`read` returns this rank's slice of a stored tensor by its name, in `dtype` unless it keeps its own.

        `recomputed` is each layer's activation checkpointing, unless the config sets one. With `defers_wgrad`,
        blocks are not compiled whole, since compiled code cannot defer. `elementwise` are kernels that have passed
        their trial. `partition` hands a finished block's parameters to ZeRO-3. `handed_on` is the layout's.
        """
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, Buffer] = {}
        self.residuals: dict[str, Tensor] = {}
        """What rounding has taken from each weight that stays in fp32. The engine keeps them up to date."""
        self.dtype, self._packs_linear_attention = dtype or torch.float32, packs_linear_attention
        self.model_config = source.config
        self.width: int = source.config.hidden_size
        self.gradients = WeightGradients()
        """The engine makes it track the parameters, once the optimiser has their main gradients."""
        self.source = source
        self._read = read
        self._read_quantized = read_quantized or (lambda name: QuantizedWeight.of(read(name), device, self.dtype))
        self._device = device
        self.groups, self._partition = groups, partition
        outline = source.outline
        has_hooks_inside = groups.tensor.size > 1 or partition is not None
        has_own_passes = any([outline.experts, outline.is_recurrent, source.has_4_bits])
        self._compile_whole = config.compile and not (
            defers_wgrad or config.liger or has_hooks_inside or has_own_passes
        )
        self._kernels = (
            None if self._compile_whole else elementwise or choose_kernels(config.liger, config.compile, device)
        )
        if config.compile:  # training, recomputing and evaluating each need their own variants of the same code
            torch.compiler.config.recompile_limit = 64

        model_config = copy.deepcopy(source.config)
        model_config._attn_implementation = IMPLEMENTATION
        self.block_arguments = shared = BlockArguments(model_config, kernel, device, self._kernels, groups.context)
        own_config = config_of_rank(model_config, groups.tensor.index, groups.tensor.size)
        for_all = False if config.activation_checkpointing == "auto" else config.activation_checkpointing
        last = source.layer_count - 1
        self.specs: list[Any] = [ModelLayerSpec(0, self.build_layer, Embedding, model_config, groups.tensor)]
        for layer in range(1, last):
            share = (handed_on or {}).get(layer, 0.0)
            arguments = own_config, layer - 1, shared, for_all or setting_of(recomputed, layer), share
            kinds = (Block, BlockTail) if share else (Block,)
            self.specs += [ModelLayerSpec(layer, self.build_layer, kind, *arguments) for kind in kinds]
        self.specs.append(ModelLayerSpec(last, self.build_layer, Head, model_config, groups.tensor))
        self.narrows_last_block = not why_not_narrowed(config, source)
        self.has_users_code = bool(config.get_layers)
        if config.get_layers:
            self.specs = _checked(load_hook("get_layers", config.get_layers)(list(self.specs)), source.layer_count)

    def build_layer(self, module: Any, changes: Sequence[Change] = ()) -> nn.Module:
        """All that happens to a layer, in order. `module` is an `Embedding`, `Block` or `Head` on the meta device."""
        self._add_lora(module)
        self._load(module)
        block = module if isinstance(module, Block) else None
        if block and self.groups.tensor.size > 1:
            styles = projection_styles(self.model_config)
            split_block(
                block.decoder, styles, self.groups.tensor, self.gradients, regathers=not runs_again(block.recompute)
            )
        experts = self._attach_parts(block) if block else None
        is_last = block and block.index == len(self.source.outline.blocks) - 1
        if block and type(block) is Block and (block.handed_on or (is_last and self.narrows_last_block)):
            block.narrow()
        compiled = block.decoder if block and self._compile_whole else None
        for change in changes:
            changed = change(module)
            module = module if changed is None else changed
        # Inside a user's wrapper, autograd may be used in ways that our kernels do not allow.
        if type(module) in (Embedding, Block, BlockTail, Head):
            if self._kernels:
                fuse(module, self._kernels)
            self._redirect_gradients(module)
            if block and experts:
                experts.gradients, experts.may_defer = self.gradients, not runs_again(block.recompute)
        if compiled is not None:
            compiled.compile(dynamic=True)
        if block and self._partition:
            keep_no_weights(module)
            self._partition(module)
        return module

    def spec_edges(self, layer_edges: list[int]) -> list[int]:
        """Cuts between layers as cuts in `specs`, where a user's extra layer stays with the one before it."""
        places: dict[int, int] = {}
        for place, spec in enumerate(self.specs):
            if isinstance(spec, ModelLayerSpec):  # A split block's tail comes after the cut.
                places.setdefault(spec.layer + 1 if spec.typename is BlockTail else spec.layer, place)
        return [0, *(places[layer] for layer in layer_edges[1:-1]), len(self.specs)]

    def _add_lora(self, module: Embedding | Block | Head) -> None:
        adapter = self.source.adapter
        for path, child in list(module.named_modules()):
            if adapter and isinstance(child, nn.Linear) and module.stored_name(path) in adapter.targets:
                module.set_submodule(path, with_lora(child, adapter))
        if adapter and isinstance(module, Block):
            targets = (adapter.by_parameter.get(module.stored_name(path)) for path in module.outline.shapes)
            module.updates.extend(ParameterUpdate(target, adapter.scale_of(target)) for target in targets if target)

    def _load(self, module: Embedding | Block | Head) -> None:
        for path, _ in list(module.named_parameters()):
            spec = self.source.spec(module.stored_name(path))
            owner, _, attribute = path.rpartition(".")
            if spec.is_quantized:
                _hold_quantized(module.get_submodule(owner), attribute, self._read_quantized(spec.name))
                continue
            if spec.name not in self.parameters:  # a tied head may share its stage with the embedding
                self.parameters[spec.name] = spec.to_parameter(self._rounded(spec), self._device)
            module.get_submodule(owner).register_parameter(attribute, self.parameters[spec.name])
            if spec.name in self.residuals:
                correct_weight(module.get_submodule(owner), attribute, self.residuals[spec.name].add)
        for path, _ in list(module.named_buffers()):
            spec, (owner, _, attribute) = self.source.spec(module.stored_name(path)), path.rpartition(".")
            stored, dtype = self._read(spec.name), torch.float32 if spec.keeps_fp32 else self.dtype
            self.buffers[spec.name] = Buffer(stored, stored.to(self._device, dtype, copy=True))
            module.get_submodule(owner).register_buffer(attribute, self.buffers[spec.name].live)

    def _rounded(self, spec: ParamSpec) -> Tensor:
        tensor = self._read(spec.name)
        if not spec.keeps_fp32:
            return tensor
        rounded = tensor.to(self.dtype)
        if self.dtype != torch.float32:
            self.residuals[spec.name] = (tensor.float() - rounded).to(self._device)
        return rounded

    def _attach_parts(self, block: Block) -> ExpertsPass | None:
        """Gives a block our linear attention and our experts, where it has such."""
        keep_examples_apart(block.decoder, self.model_config, self._packs_linear_attention)
        if not (shape := block.outline.experts):
            return None
        setup, experts = ExpertsPass(shape.total, self.groups.experts), block.decoder.get_submodule(shape.path)
        setup.attach(experts)
        for update in block.updates:
            assert isinstance(update, ParameterUpdate)
            base = update.target.base
            if base.experts:
                setup.updates[base.attribute] = update
            else:
                router = block.decoder.get_submodule(base.module.removeprefix(block.stored_name("")))
                correct_weight(router, base.attribute, partial(_updated, update))
        routers = (module for module in block.decoder.modules() if type(module).__name__.endswith("Router"))
        softmax_router = next(routers) if family_of(self.model_config).has_router_loss else None
        self.block_arguments.balance.watch(block.index, experts, shape.total, softmax_router)
        return setup

    def _redirect_gradients(self, module: nn.Module) -> None:
        """The head is left out: the chunked loss adds its weight's gradient."""
        if isinstance(module, Block) and self._compile_whole:
            redirect_compiled_gradients(module, self.gradients)
        elif isinstance(module, Block):
            redirect_gradients(module, self.gradients, may_defer=not runs_again(module.recompute))
        elif isinstance(module, Embedding):
            redirect_gradients(module, self.gradients, may_defer=False)


def _hold_quantized(module: nn.Module, attribute: str, weight: QuantizedWeight) -> None:
    delattr(module, attribute)
    setattr(module, attribute, weight)
    if type(module).forward is nn.Linear.forward:
        replace_forward(module, linear_forward)


def _updated(update: ParameterUpdate, weight: Tensor) -> Tensor:
    return weight + update.change()


def _checked(specs: Any, layer_count: int) -> list[Any]:
    is_list = isinstance(specs, list)
    if not is_list or [spec.layer for spec in specs if isinstance(spec, ModelLayerSpec)] != list(range(layer_count)):
        raise UserError(
            f"get_layers must return a list that has each of the {layer_count} layers it was given, in their order. "
            "Change one with layer.adapt(function)."
        )
    return specs
