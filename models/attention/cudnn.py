"""cuDNN's attention, through `nvidia-cudnn-frontend`. torch's own operator for it gives NaN on packed input.

cuDNN builds a plan, in about 0.1 s, for each number of examples and each longest length. The backward pass needs one
for each total of tokens too. So all of these are rounded up: the examples with empty ones, and the backward pass's
tensors with rows of zeros that belong to no example.
"""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

MODULE = "cudnn.sdpa.fwd.torch_op"  # Importing it defines the operators.
FUNCTION = "sdpa"
SHORTEST = 128  # tokens: a tile
KEPT_PLANS = 4096  # It would keep 128, and has no setting for that. Shared prefixes and two windows need some hundreds.


class Buckets(NamedTuple):
    """A micro-batch's boundaries, under the operators' names for them."""

    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    max_seqlen_q: int
    max_seqlen_kv: int
    causal_bottom_right: bool

    @classmethod
    def of(cls, offsets: Tensor, key_offsets: Tensor, longest: int, most_keys: int) -> "Buckets":
        empty = _power_of_two(len(offsets) - 1) - (len(offsets) - 1)
        of_queries, of_keys = (torch.cat([each, each[-1:].expand(empty)]) for each in (offsets, key_offsets))
        length = _power_of_two(max(SHORTEST, longest, most_keys))
        return cls(of_queries, of_keys, length, length, key_offsets is not offsets)


def total_bucket(tokens: int) -> int:
    """A power of two, or three quarters of one."""
    step = max(SHORTEST, _power_of_two(tokens) // 4)
    return -(-tokens // step) * step


def attend(query: Tensor, key: Tensor, value: Tensor, buckets: Buckets, scale: float, window: int | None) -> Tensor:
    vars(importlib.import_module(MODULE))["_GRAPH_CACHE_MAX"] = KEPT_PLANS
    options = {"is_causal": True, "window_left": window or -1, **buckets._asdict()}  # Its window counts the token too.
    return _Attention.apply(query, key, value, scale, options)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, options: dict[str, Any]) -> Tensor:
        parts = [part.contiguous() for part in (query, key, value)]  # Strides belong to a plan too.
        output, log_sums = torch.ops.cudnn.sdpa_fwd(*parts, scale, **options)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.scale, ctx.options = scale, options
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        found = torch.ops.cudnn.sdpa_bwd(
            *_filled_up([gradients[0], *saved]),
            ctx.scale,
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
            **ctx.options,
        )
        return *(gradient[: len(part)] for gradient, part in zip(found, saved[:3], strict=True)), None, None


def _filled_up(tensors: list[Tensor]) -> list[Tensor]:
    """Each with rows of zeros up to its bucket. One copy of their bytes serves all, since the host pays per launch."""
    totals = [total_bucket(len(tensor)) for tensor in tensors]
    if totals == [len(tensor) for tensor in tensors]:
        return [tensor.contiguous() for tensor in tensors]
    rows = [tensor.flatten(1).view(torch.int16) for tensor in tensors]
    sizes = [total * each.shape[1] for total, each in zip(totals, rows, strict=True)]
    missing = [size - each.numel() for size, each in zip(sizes, rows, strict=True)]
    zeros = rows[0].new_zeros(max(missing))
    joined = torch.cat(
        [part for each, count in zip(rows, missing, strict=True) for part in (each.flatten(), zeros[:count])]
    )
    pieces = zip(joined.split(sizes), tensors, strict=True)
    return [piece.view(tensor.dtype).view(-1, *tensor.shape[1:]) for piece, tensor in pieces]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
