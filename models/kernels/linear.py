"""The forward and backward pass of linear layers and embeddings, with their weight gradients outside autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .cpu import suits_onednn
from .deferred_wgrad import WeightGradients
from .forwards import modules_like, replace_forward
from .matmul import matmul

WeightGradient = Callable[[Tensor, Tensor], Tensor | None]
"""(output gradient [tokens, out], inputs [tokens, in]) -> the weight's gradient, or None if it is dealt with."""


def redirect_gradients(module: nn.Module, gradients: WeightGradients, may_defer: bool) -> None:
    """Makes the linear layers and embeddings under `module` hand their weight gradients to `gradients`."""
    for layer in modules_like(module, nn.Linear):
        replace_forward(layer, linear_forward, gradients=gradients, may_defer=may_defer)
    for layer in modules_like(module, nn.Embedding):
        replace_forward(layer, embedding_forward, gradients=gradients)


def linear_forward(
    layer: nn.Linear, input: Tensor, gradients: WeightGradients | None = None, may_defer: bool = False
) -> Tensor:
    weight = layer.weight
    if gradients and gradients.takes(weight):
        outputs = _linear(input, weight, gradients.anchor, partial(gradients.submit, weight, may_defer=may_defer))
    elif not torch.compiler.is_compiling() and suits_onednn(weight):
        outputs = _linear(input, weight, weight, lambda gradient, rows: matmul(gradient.T, rows))
    else:
        return nn.functional.linear(input, weight, layer.bias)
    return outputs if layer.bias is None else outputs + layer.bias


def embedding_forward(layer: nn.Embedding, input: Tensor, gradients: WeightGradients) -> Tensor:
    """The backward pass touches only the tokens' rows, where autograd would fill and add a whole table."""
    if layer.scale_grad_by_freq or not gradients.takes(layer.weight):
        return nn.Embedding.forward(layer, input)
    return _Rows.apply(input, gradients.anchor, layer, gradients)


def _linear(inputs: Tensor, weight: Tensor, target: Tensor, weight_gradient: WeightGradient) -> Tensor:
    """`inputs @ weight.T`. Autograd hands `target` what `weight_gradient` returns.

    Recomputation stops at a block's last saved tensor, and a custom Function saves only after it has run. So one
    Function saves the inputs and a second one multiplies, and a block's last matmul is not recomputed.
    """
    tap = _SaveInputs.apply(inputs.detach(), target, len(weight), weight_gradient) if target.requires_grad else None
    return _Multiply.apply(inputs, weight.detach(), tap)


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
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, tap: Tensor | None) -> Tensor:
        ctx.weight = weight
        return matmul(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        gradient, (for_inputs, _, for_tap) = gradients[0].contiguous(), ctx.needs_input_grad
        return matmul(gradient, ctx.weight) if for_inputs else None, None, gradient if for_tap else None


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
