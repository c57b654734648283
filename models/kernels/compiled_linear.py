"""Linear layers inside a compiled block, whose weight gradients still go straight into their fp32 sums.

The compiler cannot trace the addition to a sum, so the backward pass is one opaque operator. That operator also makes
the input's gradient, which keeps the compiler from removing it as unused. It finds its layer by a key that is a tensor,
because a Python value would be compiled in, and each block would then need code of its own.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .deferred_wgrad import WeightGradients
from .matmul import matmul

_LAYERS: "weakref.WeakValueDictionary[int, CompiledLinear]" = weakref.WeakValueDictionary()
_KEYS = itertools.count()


class CompiledLinear(nn.Linear):
    gradients: WeightGradients
    key: Tensor
    is_direct: bool

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.is_direct:
            return super().forward(inputs)
        outputs = _Linear.apply(inputs, self.weight.detach(), self.key)
        return outputs if self.bias is None else outputs + self.bias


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
    layer, gradient = _LAYERS[int(key)], gradient.contiguous()
    # It cannot wait: compiled code reuses these buffers.
    layer.gradients.submit(layer.weight, gradient.flatten(0, -2), inputs.flatten(0, -2), may_wait=False)
    return matmul(gradient, weight)


@_backward.register_fake
def _backward_shape(gradient: Tensor, inputs: Tensor, weight: Tensor, key: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape)


def redirect_compiled_gradients(block: nn.Module, gradients: WeightGradients) -> None:
    """`block` itself runs eagerly, around its compiled part."""
    for child in block.modules():
        if type(child) is nn.Linear:
            number = next(_KEYS)
            child.__class__ = CompiledLinear
            vars(child).update(gradients=gradients, key=torch.tensor([number], device="cpu"), is_direct=False)
            _LAYERS[number] = child  # type: ignore[assignment]
    block.register_forward_pre_hook(_choose_paths)


def _choose_paths(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Decides for each layer outside the compiled code, which cannot look at a weight's hooks."""
    layers = [child for child in block.modules() if isinstance(child, CompiledLinear)]
    for layer in layers:
        layer.is_direct = layer.gradients.takes(layer.weight)
    ((hidden, positions),) = arguments
    if not hidden.requires_grad and any(layer.is_direct for layer in layers):
        hidden = hidden.detach().requires_grad_()  # behind frozen layers, nothing else would call the operator
    return ((hidden, positions),)
