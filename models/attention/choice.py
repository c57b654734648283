"""Choosing the fastest attention kernel that is installed, suits the GPU and the model, and passes its trial."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetune.general_util.errors import UserError
from pipetune.models.arch.outline import AttentionShape, outline_of
from pipetune.models.kernels.trials import disagreement, failure, trial_inputs

from .packages import CUDNN, FLASH_2, FLASH_3, FLASH_4, NOT_INSTALLED, Package
from .packed import (
    Boundaries,
    Kernel,
    Paths,
    ScoreOptions,
    cudnn_varlen,
    flash3_varlen,
    flash4_varlen,
    flash_varlen,
    masked_attention,
    per_example_sdpa,
    torch_varlen,
)

TRIAL_LENGTHS = [300, 1, 37]  # the first has whole tiles of keys that a branch's window does not reach
TRIAL_WINDOW, TRIAL_CAP = 5, 1.0  # small enough to change the result
TRIAL_BRANCH = 20
MAX_HEAD_SIZE, HEAD_SIZE_MULTIPLE = 256, 8
BLACKWELL = 10
CUDNN_MISSING = (
    "it is not installed, and is the fastest kernel that needs no compiler. Run: pip install 'pipetune[gpu]'"
)


class Candidate(NamedTuple):
    name: str
    kernel: Kernel
    settings: tuple[str, ...]  # the values of `attention` that allow it, besides auto
    package: Package | None = None


CANDIDATES = (
    Candidate("flash-attn 3", flash3_varlen, ("flash", "flash3"), FLASH_3),
    Candidate("flash-attn 4", flash4_varlen, ("flash", "flash4"), FLASH_4),
    Candidate("cuDNN", cudnn_varlen, ("cudnn",), CUDNN),
    Candidate("flash-attn 2", flash_varlen, ("flash", "flash2"), FLASH_2),
    Candidate("torch's variable-length kernel", torch_varlen, ("sdpa",)),
    Candidate("SDPA for each example", per_example_sdpa, ("sdpa",)),
)
"""In the order of preference."""


def kernel_name(kernel: Kernel) -> str:
    return next((candidate.name for candidate in CANDIDATES if candidate.kernel is kernel), kernel.__name__)


def choose_attention(
    setting: str,
    model_config: Any,
    device: torch.device,
    dtype: torch.dtype,
    on_any_rank: Callable[[str | None], str | None] = lambda problem: problem,
    *,
    deterministic: bool = False,
) -> tuple[Kernel, list[str]]:
    """The kernel, and a note on each one that was passed over. `on_any_rank` gives all ranks one's problem."""
    reasons: list[str] = []
    notes: list[str] = []
    shapes = outline_of(model_config).attentions
    if 0 < len(narrow := [shape for shape in shapes if not is_too_wide(shape)]) < len(shapes):
        shapes = narrow
        if device.type == "cuda":
            notes.append(f"Blocks with heads above the size {MAX_HEAD_SIZE} attend by SDPA for each example.")

    def first(problem_of: Callable[..., str | None], subject: Any) -> str | None:
        return on_any_rank(next(filter(None, (problem_of(subject, shape, device, dtype) for shape in shapes)), None))

    for candidate in (each for each in CANDIDATES if setting == "auto" or setting in each.settings):
        obstacle = first(partial(_obstacle, deterministic=deterministic), candidate)
        fault = None if obstacle else first(_trial, candidate.kernel)
        if not (obstacle or fault):
            return candidate.kernel, notes
        reasons.append(f"{candidate.name}: {obstacle or fault}")
        if fault and setting != "auto":
            break
        if fault or obstacle == CUDNN_MISSING or _is_installed(candidate, device):
            notes.append(f"Passing over {reasons[-1]}")
    remedy = "Check the GPU and the build of torch." if setting == "auto" else "Use attention=auto."
    raise UserError(f"attention={setting} cannot run here. {' '.join(reasons)} {remedy}")


def is_too_wide(shape: AttentionShape) -> bool:
    """Whether no variable-length kernel takes such heads."""
    return max(shape.size, shape.value_size) > MAX_HEAD_SIZE


def _obstacle(
    candidate: Candidate, shape: AttentionShape, device: torch.device, dtype: torch.dtype, deterministic: bool
) -> str | None:
    """Why the kernel is not worth a trial."""
    if candidate.kernel is per_example_sdpa:
        return None
    if device.type != "cuda":
        return "it needs a GPU."
    package = candidate.package or FLASH_2  # torch's kernel is a build of that one
    is_flash = candidate.package not in (None, CUDNN)
    missing = package.import_obstacle() if candidate.package else None
    if missing and is_flash:
        return missing
    if (major := torch.cuda.get_device_capability(device)[0]) not in package.majors:
        return f"it needs {package.gpus}."
    if dtype == torch.float32:
        return "it needs precision=bf16 or fp16."
    if (size := max(shape.size, shape.value_size)) % HEAD_SIZE_MULTIPLE or is_too_wide(shape):
        return f"it does not take heads of size {size}."
    if candidate.package is CUDNN and (deterministic or (major, size) == (BLACKWELL, MAX_HEAD_SIZE)):
        return "its deterministic backward pass, which it would take here, needs memory for all scores."
    if shape.has_sinks and candidate.package:
        return "it has no gradient for attention sinks."
    if shape.cap and not is_flash:
        return "it cannot cap the scores."
    if shape.dropout and not (is_flash and package.has_dropout):
        return "it has no dropout."
    if shape.dropout and shape.cap:
        return "it has no dropout on capped scores."
    return CUDNN_MISSING if missing == NOT_INSTALLED else missing


def _is_installed(candidate: Candidate, device: torch.device) -> bool:
    """Whether the user has added it. cuDNN's comes with the usual install, so only a broken one is worth a note."""
    if device.type != "cuda" or not candidate.package:
        return False
    obstacle = candidate.package.import_obstacle()
    return obstacle != NOT_INSTALLED and (candidate.package is not CUDNN or obstacle is not None)


def _trial(kernel: Kernel, shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> str | None:
    """How the kernel fails with the model's own heads, windows and caps, or None."""
    if device.type != "cuda":
        return None
    tokens, size = sum(TRIAL_LENGTHS), max(shape.size, shape.value_size)
    parts = [(tokens, count, size) for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
    inputs = trial_inputs([*parts, *([(shape.heads,)] if shape.has_sinks else [])], dtype)
    positions = torch.cat([torch.arange(length, device="cpu") for length in TRIAL_LENGTHS])
    boundaries = Boundaries.from_positions(positions.to(device))
    scale = 1.5 * size**-0.5  # not the default, which a kernel that ignored it would take

    def fast(options: ScoreOptions, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return kernel(query, key, value, boundaries, scale, 0.0, options._replace(sinks=sinks))

    for window in [None, TRIAL_WINDOW] if shape.window else [None]:
        options = ScoreOptions(window, TRIAL_CAP if shape.cap else None)
        if problem := disagreement(
            partial(fast, options), partial(_plain_attention, positions, scale, options), inputs, device
        ):
            return problem
    # Under shared prefixes, an example has only its last queries.
    kept = [min(length, TRIAL_BRANCH) for length in TRIAL_LENGTHS]
    ends = torch.cat(
        [
            places[-count:]
            for places, count in zip(torch.arange(tokens, device="cpu").split(TRIAL_LENGTHS), kept, strict=True)
        ]
    )
    offsets = torch.tensor([0, *itertools.accumulate(kept)], dtype=torch.int32, device=device)
    branches = Boundaries(kept, offsets, paths=Paths(boundaries.lengths, boundaries.offsets))

    def of_branches(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return kernel(query[ends.to(device)], key, value, branches, scale, 0.0, options._replace(sinks=sinks))

    if problem := disagreement(
        of_branches, lambda *parts: _plain_attention(positions, scale, options, *parts)[ends], inputs, device
    ):
        return problem
    if shape.dropout:  # random, so only a failure shows
        try:
            query, key, value = (part.to(device).requires_grad_() for part in inputs[:3])
            with torch.enable_grad(), torch.random.fork_rng([device]):
                kernel(query, key, value, boundaries, scale, shape.dropout, options).sum().backward()
        except Exception as error:
            return failure(error)
    return None


def _plain_attention(positions: Tensor, scale: float, options: ScoreOptions, *parts: Tensor) -> Tensor:
    places = torch.arange(len(positions), device="cpu")
    ages = places.unsqueeze(1) - places
    visible = (ages >= 0) & (ages <= positions.unsqueeze(1)) & (ages < (options.window or len(positions)))
    query, key, value = (part.transpose(0, 1).unsqueeze(0) for part in parts[:3])
    sinks = parts[3].view(-1, 1, 1) if parts[3:] else None
    return masked_attention(query, key, value, visible, scale, 0.0, options.cap, sinks).squeeze(0).transpose(0, 1)
