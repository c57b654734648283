"""Linear layers inside a compiled block, whose weight gradients still go straight into the main gradients.

The compiler cannot trace that accumulation, so the backward pass is one opaque operator. That operator also makes
the input's gradient, which keeps the compiler from removing it as unused. It finds its layer by a key that is a tensor,
because a Python value would be compiled in, and each block would then need code of its own.
"""

import itertools
import weakref
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .deferred_wgrad import WeightGradients
from .forwards import has_no_users_forward, modules_like
from .matmul import matmul

_LINKS: "weakref.WeakValueDictionary[int, _Link]" = weakref.WeakValueDictionary()
_KEYS = itertools.count()


class _Link:
    """Joins a linear layer in compiled code to its weight's gradient."""

    def __init__(self, layer: nn.Linear, gradients: WeightGradients) -> None:
        self.layer, self.gradients = layer, gradients
        number = next(_KEYS)
        self.key = torch.tensor([number], device="cpu")
        self.is_direct = False  # whether the present pass bypasses autograd
        _LINKS[number] = self


def _forward(layer: Any, input: Tensor) -> Tensor:
    link: _Link = layer.gradient_link
    if not link.is_direct:
        return nn.functional.linear(input, layer.weight, layer.bias)
    outputs = _Linear.apply(input, layer.weight.detach(), link.key)
    return outputs if layer.bias is None else outputs + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, key)
        return nn.functional.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _backward(gradients[0], *ctx.saved_tensors), None, None


@torch.library.custom_op("pipetune::linear_backward", mutates_args=())
def _backward(gradient: Tensor, inputs: Tensor, weight: Tensor, key: Tensor) -> Tensor:
    link, gradient = _LINKS[int(key)], gradient.contiguous()
    # It cannot be deferred: compiled code reuses these buffers.
    link.gradients.submit(link.layer.weight, gradient.flatten(0, -2), inputs.flatten(0, -2), may_defer=False)
    return matmul(gradient, weight)


@_backward.register_fake
def _backward_shape(gradient: Tensor, inputs: Tensor, weight: Tensor, key: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape)


def redirect_compiled_gradients(block: nn.Module, gradients: WeightGradients) -> None:
    """`block` itself runs eagerly, around its compiled part."""
    links = [_Link(layer, gradients) for layer in modules_like(block, nn.Linear)]
    for link in links:
        if has_no_users_forward(link.layer):
            # The compiler tells bound methods apart by their function, so blocks share code. Partials it would not.
            vars(link.layer).update(gradient_link=link, forward=MethodType(_forward, link.layer))
    block.register_forward_pre_hook(partial(_choose_paths, links))


def _choose_paths(links: list[_Link], block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Decides for each layer outside the compiled code, which cannot look at a weight's hooks."""
    for link in links:
        link.is_direct = link.gradients.takes(link.layer.weight)
    ((hidden, positions),) = arguments
    if not hidden.requires_grad and any(link.is_direct for link in links):
        hidden = hidden.detach().requires_grad_()  # behind frozen layers, nothing else would call the operator
    return ((hidden, positions),)
