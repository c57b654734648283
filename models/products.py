"""Matrix products. On AMD processors torch takes a slow path of Intel's MKL, and oneDNN is about twice as fast."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

TILE = 2**20  # numbers
MIN_TILE_ROWS = 512


def suits_onednn(tensor: Tensor) -> bool:
    enabled = bool(torch.backends.mkldnn.enabled)
    return enabled and tensor.is_cpu and tensor.dtype == torch.float32 and _amd_with_onednn()


@functools.cache
def _amd_with_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, outside autograd. `left` may have more than two dimensions."""
    if not suits_onednn(left):
        return left @ right
    if right.numel() <= TILE or len(right) <= right.shape[1]:
        return _by_onednn(left, right)
    first, *others = _tiles(*right.shape)
    total = _by_onednn(left[..., first], right[first])
    for tile in others:
        total += _by_onednn(left[..., tile], right[tile])
    return total


@torch.no_grad()
def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may have more bits."""
    if left.dtype == total.dtype and not suits_onednn(left):
        total.addmm_(left, right)
    elif left.is_cuda and torch.cuda.get_device_capability(left.device) >= (8, 0):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)  # never rounded to 16 bits
    else:
        for tile in _tiles(*total.shape) if left.is_cpu else [slice(None)]:
            total[tile] += product(left[tile], right)


class Workspace:
    """For a large product that is soon done with. Made anew in ever other sizes, it would fragment a CPU's heap."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, device="cpu")

    @torch.no_grad()
    def product(self, left: Tensor, right: Tensor, most: int) -> Tensor:
        """In fp32, and valid until the next call. None will have more than `most` numbers."""
        if not left.is_cpu:
            return (left @ right).float()
        size = len(left) * right.shape[1]
        if len(self._buffer) < size:  # pages that are never written take no memory
            self._buffer = torch.empty(max(size, most), dtype=torch.float32, device="cpu")
        result = self._buffer[:size].view(len(left), right.shape[1])
        if left.dtype == torch.float32 and not suits_onednn(left):
            return torch.mm(left, right, out=result)
        for tile in _tiles(right.shape[1], len(right)):
            result[:, tile] = product(left, right[:, tile])
        return result


def _tiles(rows: int, columns: int) -> list[slice]:
    """oneDNN copies its factors and cannot add to a result, so a large matrix goes in parts that stay in the cache."""
    size = max(MIN_TILE_ROWS, TILE // columns // 64 * 64)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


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
