"""Matrix products. On AMD processors torch takes a slow path of Intel's MKL, and oneDNN is about twice as fast."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def suits_onednn(tensor: Tensor) -> bool:
    enabled = bool(torch.backends.mkldnn.enabled)
    return enabled and tensor.is_cpu and tensor.dtype == torch.float32 and _amd_with_onednn()


@functools.cache
def _amd_with_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, outside autograd. `left` may have more than two dimensions."""
    if suits_onednn(left):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


@torch.no_grad()
def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may have more bits."""
    if left.dtype == total.dtype and not suits_onednn(left):
        total.addmm_(left, right)
    elif left.is_cuda and torch.cuda.get_device_capability(left.device) >= (8, 0):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)  # never rounded to 16 bits
    else:
        total.add_(product(left, right))


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Linear.apply(inputs.reshape(-1, self.in_features), self.weight).view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return product(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (inputs, weight), (for_inputs, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradients[0].contiguous()
        return product(gradient, weight) if for_inputs else None, product(gradient.T, inputs) if for_weight else None


def speed_up_linears(module: nn.Module) -> None:
    for child in module.modules():
        if type(child) is nn.Linear and suits_onednn(child.weight):
            child.__class__ = OneDnnLinear
