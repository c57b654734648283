"""Taking rows of a tensor and putting them back. Neither saves a tensor, which would prolong recomputation."""

from typing import Any

import torch
from torch import Tensor


def take_rows(source: Tensor, rows: Tensor) -> Tensor:
    """`source[rows]`, whose backward pass adds a row's gradients in fp32."""
    return _TakeRows.apply(source, rows)


def put_rows(source: Tensor, rows: Tensor, count: int) -> Tensor:
    """`count` rows of zeros, with those of `source` at the distinct places `rows`."""
    return _PutRows.apply(source, rows, count)


class _PutRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, rows: Tensor, count: int) -> Tensor:
        ctx.rows = rows
        return source.new_zeros(count, *source.shape[1:]).index_copy_(0, rows, source)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0].index_select(0, ctx.rows), None, None


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, source.shape
        return source.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, gradients[0].float())
        return total.to(gradients[0].dtype), None
