"""The forward and backward pass of linear layers and embeddings, with their weight gradients outside autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pipetune.models.quantized.weight import QuantizedWeight, dense

from .cpu import is_emulated, suits_onednn
from .deferred_wgrad import RemoteInputs, WeightGradients
from .forwards import modules_like, replace_forward
from .matmul import add_matmul, matmul

WeightGradient = Callable[[Tensor, Tensor], Tensor | None]
"""(output gradient [tokens, out], inputs [tokens, in]) -> the weight's gradient, or None if it is dealt with."""


class Sharding(Protocol):
    """What tensor parallelism changes in a linear layer."""

    @property
    def gaps(self) -> int:
        """The collectives during which its weight gradient is computed, a part in each."""

    @property
    def adds_bias(self) -> bool:
        """Where the ranks' outputs are summed, only one adds the bias."""

    def input_for_later(self, inputs: Tensor) -> RemoteInputs | None:
        """What to keep in place of the inputs, if they can be fetched again."""

    def on_each_token(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """`function(inputs)`, for a function of single tokens with a narrow result."""


def set_sharding(layer: nn.Module, sharding: Sharding) -> None:
    vars(layer)["sharding"] = sharding
    if type(layer).forward is nn.Linear.forward:
        replace_forward(layer, linear_forward)


def sharding_of(layer: nn.Module) -> Sharding | None:
    return vars(layer).get("sharding")


def keep_no_weights(module: nn.Module) -> None:
    """For ZeRO-3, which frees a weight between the passes. Autograd would hold on to a view of each."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            vars(layer)["keeps_no_weight"] = True
    for layer in modules_like(module, nn.Linear):
        replace_forward(layer, linear_forward)


def redirect_gradients(module: nn.Module, gradients: WeightGradients, may_defer: bool) -> None:
    """Makes the linear layers and embeddings under `module` hand their weight gradients to `gradients`."""
    for layer in modules_like(module, nn.Linear):
        replace_forward(layer, linear_forward, gradients=gradients, may_defer=may_defer)
    for layer in modules_like(module, nn.Embedding):
        replace_forward(layer, embedding_forward, gradients=gradients)


def linear_forward(
    layer: nn.Linear, input: Tensor, gradients: WeightGradients | None = None, may_defer: bool = False
) -> Tensor:
    weight, sharding = layer.weight, sharding_of(layer)
    bias: Tensor | None = layer.bias
    if bias is not None and sharding and not sharding.adds_bias:
        bias = bias * 0  # It stays in the graph, so that all ranks have a gradient to sum.
    if isinstance(weight, QuantizedWeight):
        outputs = _Multiply.apply(input, (weight,), None)
    elif gradients and gradients.takes(weight):
        submit = partial(gradients.submit, weight, may_defer=may_defer, gaps=sharding.gaps if sharding else 0)
        if sharding and (later := sharding.input_for_later(input)):
            nothing = input.new_empty(*input.shape[:-1], 1)
            outputs = _linear(input, layer, gradients.anchor, lambda gradient, _: submit(gradient, later), nothing)
        else:
            outputs = _linear(input, layer, gradients.anchor, submit, input)
    elif not torch.compiler.is_compiling() and (
        suits_onednn(weight) or is_emulated(weight) or "keeps_no_weight" in vars(layer)
    ):
        outputs = _linear(input, layer, weight, lambda gradient, rows: matmul(gradient.T, rows), input)
    else:
        return nn.functional.linear(input, weight, bias)
    return outputs if bias is None else outputs + bias


def embedding_forward(layer: nn.Embedding, input: Tensor, gradients: WeightGradients) -> Tensor:
    """The backward pass touches only the tokens' rows, where autograd would fill and add a whole table."""
    if layer.scale_grad_by_freq or not gradients.takes(layer.weight):
        return nn.Embedding.forward(layer, input)
    return _Rows.apply(input, gradients.anchor, layer, gradients)


def _linear(inputs: Tensor, layer: nn.Linear, target: Tensor, weight_gradient: WeightGradient, saved: Tensor) -> Tensor:
    """`inputs @ layer.weight.T`. Autograd hands `target` what `weight_gradient` returns, given `saved` as the inputs.

    Recomputation stops at a block's last saved tensor, and a custom Function saves only after it has run. So one
    Function saves the inputs and a second one multiplies, and a block's last matmul is not recomputed.
    """
    tap = (
        _SaveInputs.apply(saved.detach(), target, len(layer.weight), weight_gradient) if target.requires_grad else None
    )
    return _Multiply.apply(inputs, (layer.weight,), tap)


class _SaveInputs(torch.autograd.Function):
    """Returns a stand-in of the output's shape, with no memory behind it, through which its gradient comes back."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, target: Tensor, width: int, weight_gradient: WeightGradient) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight_gradient = weight_gradient
        return inputs.new_empty_strided((*inputs.shape[:-1], width), [0] * inputs.dim())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor | None, None, None]:
        (inputs,) = ctx.saved_tensors
        return None, ctx.weight_gradient(_as_rows(gradients[0]), _as_rows(inputs)), None, None


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, hidden_from_autograd: tuple[Tensor], tap: Tensor | None) -> Tensor:
        (ctx.weight,) = hidden_from_autograd
        return _outputs(inputs, ctx.weight).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        gradient, (for_inputs, _, for_tap) = gradients[0].contiguous(), ctx.needs_input_grad
        return _input_gradient(gradient, ctx.weight) if for_inputs else None, None, gradient if for_tap else None


def _outputs(inputs: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    if not (isinstance(weight, QuantizedWeight) and weight.is_tiled):
        return matmul(inputs, dense(weight).T)
    outputs = inputs.new_empty(*inputs.shape[:-1], weight.shape[0])
    for rows, tile in weight.tiles():
        outputs[..., rows] = matmul(inputs, tile.T)
    return outputs


def _input_gradient(gradient: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    if not (isinstance(weight, QuantizedWeight) and weight.is_tiled):
        return matmul(gradient, dense(weight))
    total = gradient.new_zeros(*gradient.shape[:-1], weight.shape[1], dtype=torch.float32)
    for rows, tile in weight.tiles():
        add_matmul(_as_rows(total), _as_rows(gradient)[:, rows].float(), tile.float())
    return total.to(gradient.dtype)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, anchor: Tensor, layer: nn.Embedding, gradients: WeightGradients) -> Tensor:
        ctx.ids, ctx.layer, ctx.gradients = ids.flatten(), layer, gradients
        return nn.Embedding.forward(layer, ids)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None, None]:
        ids, layer, gradient = ctx.ids, ctx.layer, gradients[0].flatten(0, -2).float()
        if layer.padding_idx is not None:
            gradient = gradient.masked_fill((ids == layer.padding_idx).unsqueeze(1), 0)
        ctx.gradients.main_gradient(layer.weight).index_add_(0, ids, gradient)
        return None, None, None, None
