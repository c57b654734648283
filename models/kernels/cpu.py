"""Matmuls that torch does slowly on a CPU: on some of AMD's, fp32 by MKL, where oneDNN is twice as fast; and 16 bits.

Nothing here runs on a GPU. `torch.backends.mkldnn.enabled = False` turns oneDNN off.
"""

import functools
from pathlib import Path

import torch
from torch import Tensor

TILE = 2**20  # elements that stay in the cache
SMALL = 2**12  # elements of a matrix, up to which preparing its kernel takes longer than the product
MIN_TILE_ROWS = 512
TILE_ROWS_MULTIPLE = 64


def suits_onednn(tensor: Tensor) -> bool:
    enabled = bool(torch.backends.mkldnn.enabled)
    return enabled and tensor.is_cpu and tensor.dtype == torch.float32 and _amd_with_onednn()


def is_emulated(tensor: Tensor) -> bool:
    """Whether this CPU has no matmul for the tensor's 16 bits. torch's emulation is eight times as slow as fp32."""
    return tensor.is_cpu and tensor.itemsize == 2 and not _has_matmul(tensor.dtype)


@functools.cache
def _has_matmul(dtype: torch.dtype) -> bool:
    flags = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", " bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "asimdhp"),
    }
    return any(flag in Path("/proc/cpuinfo").read_text() for flag in flags[dtype])


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    if right.numel() <= TILE or len(right) <= right.shape[1] or not right.is_contiguous():
        return _by_onednn(left, right)
    first, *others = tiles(*right.shape)
    total = _by_onednn(left[..., first], right[first])
    for tile in others:
        total += _by_onednn(left[..., tile], right[tile])
    return total


def tiles(rows: int, columns: int) -> list[slice]:
    """A matrix's rows in parts that fit in the cache. oneDNN copies its factors, and cannot add to a result."""
    size = max(MIN_TILE_ROWS, TILE // columns // TILE_ROWS_MULTIPLE * TILE_ROWS_MULTIPLE)
    return [slice(start, start + size) for start in range(0, rows, size)]


@functools.cache
def _amd_with_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    # For a matrix with gaps between its rows, oneDNN takes a reference kernel that is hundreds of times as slow.
    right = right if right.T.is_contiguous() else right.contiguous()
    if left.dim() == 2 and left.stride(0) == 1:  # It gets transposed, which torch does quickly only without gaps.
        left = left.T.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
