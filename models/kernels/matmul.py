"""Matrix products. On AMD processors torch takes a slow path of Intel's MKL, and oneDNN is about twice as fast."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .trials import failure, trial_inputs

ALIGNMENT = 8  # elements
TRIAL_SIZE = 64
TILE = 2**20  # numbers
MIN_TILE_ROWS = 512


def suits_onednn(tensor: Tensor) -> bool:
    enabled = bool(torch.backends.mkldnn.enabled)
    return enabled and tensor.is_cpu and tensor.dtype == torch.float32 and _amd_with_onednn()


@functools.cache
def _amd_with_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def matmul(left: Tensor, right: Tensor) -> Tensor:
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
def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may have more bits."""
    if left.dtype == total.dtype and not suits_onednn(left):
        total.addmm_(left, right)
    elif left.is_cuda and _has_wide_output(left.device) and not wide_matmul_problem(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)  # never rounded to 16 bits
    else:
        for tile in _tiles(*total.shape) if left.is_cpu else [slice(None)]:
            total[tile] += matmul(left[tile], right)


@functools.cache
def wide_matmul_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """How the matmul that adds to fp32 in place fails its trial on this device. `add_matmul` then does without it."""
    if device.type != "cuda" or dtype == torch.float32 or not _has_wide_output(device):
        return None
    left, right = trial_inputs([(TRIAL_SIZE, TRIAL_SIZE)] * 2, dtype)
    try:
        total = torch.ones(TRIAL_SIZE, TRIAL_SIZE, dtype=torch.float32, device=device)
        torch.addmm(total, left.to(device).T, right.to(device), out_dtype=total.dtype, out=total)
        is_right = torch.allclose(total.cpu(), 1 + left.T.float() @ right.float(), rtol=1e-4, atol=1e-3)
    except Exception as error:
        return failure(error)
    return None if is_right else "it differs from the plain formula on a trial input."


@functools.cache
def _has_wide_output(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def aligned_parts(size: int, device: torch.device) -> list[slice]:
    """A dimension as an aligned part and a short rest. cuBLAS takes slow kernels for rows of any other length."""
    aligned = size - size % ALIGNMENT
    return [slice(aligned), slice(aligned, size)] if device.type == "cuda" and 0 < aligned < size else [slice(size)]


class Workspace:
    """For a large product that is soon done with. Made anew in ever other sizes, it would fragment a CPU's heap."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, device="cpu")

    @torch.no_grad()
    def matmul(self, left: Tensor, right: Tensor, most: int) -> Tensor:
        """In fp32, and valid until the next call. None will have more than `most` numbers."""
        if not left.is_cpu:
            result = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
            for part in aligned_parts(right.shape[1], left.device):
                result[:, part] = left @ right[:, part]
            return result
        size = len(left) * right.shape[1]
        if len(self._buffer) < size:  # pages that are never written take no memory
            self._buffer = torch.empty(max(size, most), dtype=torch.float32, device="cpu")
        result = self._buffer[:size].view(len(left), right.shape[1])
        if left.dtype == torch.float32 and not suits_onednn(left):
            return torch.mm(left, right, out=result)
        for tile in _tiles(right.shape[1], len(right)):
            result[:, tile] = matmul(left, right[:, tile])
        return result


def _tiles(rows: int, columns: int) -> list[slice]:
    """oneDNN copies its factors and cannot add to a result, so a large matrix goes in parts that stay in the cache."""
    size = max(MIN_TILE_ROWS, TILE // columns // 64 * 64)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


WeightGradient = Callable[[Tensor, Tensor], Tensor | None]
"""(output gradient [tokens, out], inputs [tokens, in]) -> the weight's gradient, or None if it is dealt with."""


def linear(inputs: Tensor, weight: Tensor, target: Tensor, weight_gradient: WeightGradient) -> Tensor:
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


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = linear(inputs, self.weight, self.weight, lambda gradient, rows: matmul(gradient.T, rows))
        return outputs if self.bias is None else outputs + self.bias


def speed_up_linears(module: nn.Module) -> None:
    for child in module.modules():
        if type(child) is nn.Linear and suits_onednn(child.weight):
            child.__class__ = OneDnnLinear
