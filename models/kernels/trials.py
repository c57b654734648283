"""Holding a fast kernel against a plain formula, on a tiny input and on the run's own device.

GPUs, drivers and kernel packages come in more combinations than any test covers, so each run tries its own.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pipetune.general_util.errors import one_line

ROUNDINGS = 8  # the allowed error, in units of the format's epsilon; a wrong mask or scale is far above it
TF32_EPSILON = 2**-10

Formula = Callable[..., Tensor | tuple[Tensor, ...]]


def trial_inputs(shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[Tensor]:
    """Normal noise on the CPU, from a generator of its own, so that the run's random numbers stay as they are."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator, device="cpu").to(dtype) for shape in shapes]


def disagreement(fast: Formula, plain: Formula, inputs: Sequence[Tensor], device: torch.device) -> str | None:
    """How `fast` on `device` fails, or differs from `plain` in fp32 on the CPU, in its outputs or their gradients."""
    dtype = inputs[0].dtype
    expected = _outputs_and_gradients(plain, [tensor.float() for tensor in inputs], dtype)
    try:
        found = _outputs_and_gradients(fast, [tensor.to(device) for tensor in inputs], dtype)
        return mismatch(found, expected, dtype)
    except Exception as error:  # other people's kernels raise anything
        return failure(error)


def mismatch(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> str | None:
    """How a kernel's results in `dtype` differ from the formula's, which are in fp32 on the CPU."""
    errors = [(ours.cpu().float() - other).norm() / other.norm() for ours, other in zip(found, expected, strict=True)]
    worst = float(torch.stack(errors).max())
    return (
        None if worst <= tolerance_of(dtype) else f"it differs from the plain formula by {worst:.0%} on a trial input."
    )


def tolerance_of(dtype: torch.dtype) -> float:
    return ROUNDINGS * max(torch.finfo(dtype).eps, TF32_EPSILON)


def failure(error: Exception) -> str:
    return f"it fails on a trial input with {type(error).__name__}: {one_line(error)}"


@torch.enable_grad()
def _outputs_and_gradients(formula: Formula, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = formula(*(leaf.clone() for leaf in leaves))  # some kernels overwrite their inputs
    outputs = [result] if isinstance(result, Tensor) else list(result)
    values = [output.detach().clone() for output in outputs]
    noise = trial_inputs([output.shape for output in outputs], dtype)
    # Reversed, or the noise would equal the first input.
    gradients = [part.flatten().flip(0).view_as(part).to(output) for part, output in zip(noise, outputs, strict=True)]
    return [*values, *torch.autograd.grad(outputs, leaves, gradients)]
