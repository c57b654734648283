"""Grouped matmuls: rows that are sorted by expert, each times its own expert's matrix.

On an H100 or B200 in bf16 that is one kernel, which reads the groups' sizes on the device. Elsewhere it is a
matmul for each expert. The grouped kernel can neither write fp32 nor add to a result, so a weight gradient always takes
a matmul for each expert, straight into the main gradient. The sizes go to the host as soon as they are known, and have
long arrived by then.
"""

import functools
import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipetune.models.formats.nf4 import QuantizedWeight
from pipetune.models.kernels.matmul import ALIGNMENT, add_matmul, matmul_into
from pipetune.models.kernels.trials import disagreement, trial_inputs
from pipetune.models.ops.gradients import LayerGradients

MAJORS = (9, 10)  # on other GPUs, torch's grouped matmul is a loop that waits for the device
TRIAL_GROUPS, TRIAL_SIZE = [21, 0, 1, 42], 64


class Segments:
    """The rows of each expert."""

    def __init__(self, counts: Tensor, on_host: list[int] | None = None) -> None:
        self._counts, self._on_host, self._arrived = counts, on_host, None
        self._copy = counts
        if counts.is_cuda and on_host is None:
            self._copy = torch.empty(counts.shape, dtype=counts.dtype, device="cpu", pin_memory=True)
            self._copy.copy_(counts, non_blocking=True)
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    @cached_property
    def ends(self) -> Tensor:
        return self._counts.cumsum(0, dtype=torch.int32)

    @cached_property
    def spans(self) -> list[tuple[int, slice]]:
        """The experts that have rows, and those rows."""
        if self._arrived and not self._arrived.query():
            self._arrived.synchronize()
        edges = itertools.accumulate(self._on_host or self._copy.tolist(), initial=0)
        return [(expert, slice(*pair)) for expert, pair in enumerate(itertools.pairwise(edges)) if pair[0] < pair[1]]


class Rows(NamedTuple):
    """A grouped matmul's input, and how to make it again from less memory."""

    values: Tensor
    source: Tensor
    picks: Tensor | None = None  # each row's index in `source`

    @classmethod
    def of(cls, values: Tensor) -> "Rows":
        return cls(values, values)


class Stack(NamedTuple):
    """The matrices of this rank's experts."""

    weight: Any  # a tensor or a QuantizedWeight
    is_transposed: bool = False

    def times(self, rows: Tensor, segments: "Segments", is_backward: bool = False) -> Tensor:
        """[rows, in] -> [rows, out], or the reverse, outside autograd. 4 bits are dequantised a part at a time."""

        def factor(weight: Tensor) -> Tensor:
            return weight if is_backward != self.is_transposed else weight.mT

        if not isinstance(self.weight, QuantizedWeight):
            return grouped_matmul(rows, factor(self.weight.detach()), segments)
        output = rows.new_empty(len(rows), self.weight.shape[2 if is_backward != self.is_transposed else 1])
        spans = dict(segments.spans)
        for first, some in self.weight.by_experts(list(spans)):
            for expert in spans.keys() & range(first, first + len(some)):
                matmul_into(output[spans[expert]], rows[spans[expert]], factor(some[expert - first]))
        return output


def grouped_linear(rows: Rows, stack: Stack, segments: Segments, gradients: LayerGradients | None = None) -> Tensor:
    """[rows, in] -> [rows, out]. Unless `gradients` takes the weight's gradient, autograd gets it."""
    weight_gradient: Callable[..., Tensor | None]
    if gradients and gradients.takes(stack.weight):
        target, weight_gradient = gradients.of_rank.anchor, partial(_submit, gradients, stack, segments)
    else:
        target, weight_gradient = stack.weight, partial(_for_autograd, stack, segments)
    saved = (rows.source.detach(), rows.picks) if target.requires_grad else (None, None)
    return _Grouped.apply(
        rows.values, target if target.requires_grad else None, *saved, stack, segments, weight_gradient
    )


def grouped_matmul(rows: Tensor, matrices: Tensor, segments: Segments) -> Tensor:
    """[rows, in] x [experts, in, out], outside autograd."""
    if _has_kernel(rows, matrices):
        return nn.functional.grouped_mm(rows, matrices, offs=segments.ends)
    output = rows.new_empty(len(rows), matrices.shape[2])
    for expert, span in segments.spans:
        matmul_into(output[span], rows[span], matrices[expert])
    return output


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        target: Tensor | None,
        source: Tensor | None,
        picks: Tensor | None,
        stack: Stack,
        segments: Segments,
        weight_gradient: Callable[..., Tensor | None],
    ) -> Tensor:
        ctx.save_for_backward(source, picks)
        ctx.stack, ctx.segments, ctx.weight_gradient = stack, segments, weight_gradient
        return stack.times(rows, segments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, (for_rows, for_target) = gradients[0].contiguous(), ctx.needs_input_grad[:2]
        return (
            ctx.stack.times(gradient, ctx.segments, is_backward=True) if for_rows else None,
            ctx.weight_gradient(gradient, *ctx.saved_tensors) if for_target else None,
            *[None] * 5,
        )


def _submit(
    gradients: LayerGradients,
    stack: Stack,
    segments: Segments,
    gradient: Tensor,
    source: Tensor,
    picks: Tensor | None,
) -> None:
    def add(source: Tensor) -> None:
        _add_products(gradients.of_rank.main_gradient(stack.weight), stack, segments, gradient, _picked(source, picks))

    gradients.of_rank.submit_job(add, source, gradients.may_defer)


def _for_autograd(stack: Stack, segments: Segments, gradient: Tensor, source: Tensor, picks: Tensor | None) -> Tensor:
    rows = _picked(source, picks)
    if _has_kernel(rows, stack.weight):
        left, right = (rows, gradient) if stack.is_transposed else (gradient, rows)
        return nn.functional.grouped_mm(left.T, right, offs=segments.ends)
    total = torch.zeros_like(stack.weight, memory_format=torch.contiguous_format)
    _add_products(total, stack, segments, gradient, rows)
    return total


def _add_products(total: Tensor, stack: Stack, segments: Segments, gradient: Tensor, rows: Tensor) -> None:
    left, right = (rows, gradient) if stack.is_transposed else (gradient, rows)
    for expert, span in segments.spans:
        add_matmul(total[expert], left[span].T, right[span])


def _picked(source: Tensor, picks: Tensor | None) -> Tensor:
    return source if picks is None else source.index_select(0, picks)


def _has_kernel(rows: Tensor, matrices: Tensor) -> bool:
    is_aligned = not any(size % ALIGNMENT for size in matrices.shape[1:])
    return rows.is_cuda and len(rows) > 0 and is_aligned and not grouped_matmul_problem(rows.device, rows.dtype)


@functools.cache
def grouped_matmul_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the grouped kernel cannot be used on this GPU."""
    if dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in MAJORS:
        return "it needs bf16 and a Hopper or data-centre Blackwell GPU."
    inputs = trial_inputs([(sum(TRIAL_GROUPS), TRIAL_SIZE), (len(TRIAL_GROUPS), TRIAL_SIZE, TRIAL_SIZE)], dtype)
    ends = torch.tensor(TRIAL_GROUPS, device="cpu").cumsum(0, dtype=torch.int32).to(device)

    def fast(rows: Tensor, weight: Tensor) -> Tensor:
        return nn.functional.grouped_mm(rows, weight.mT, offs=ends)

    def plain(rows: Tensor, weight: Tensor) -> Tensor:
        return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(TRIAL_GROUPS), weight, strict=True)])

    return disagreement(fast, plain, inputs, device)
