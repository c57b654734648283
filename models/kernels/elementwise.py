"""A block's element-wise work, with fewer passes over memory and fewer saved tensors than transformers needs.

No kernel may overwrite its input or its output's gradient: a deferred weight gradient may still need them.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipetune.general_util.errors import UserError
from pipetune.models.arch.families import family_of
from pipetune.models.arch.outline import outline_of

from .trials import disagreement, trial_inputs

TRIAL_TOKENS = 19


class Kernels(NamedTuple):
    norm: Callable[[Tensor, Tensor, float], Tensor]
    """(hidden, weight, epsilon) -> RMSNorm"""
    gate: Callable[[Tensor, Tensor], Tensor]
    """(gate, up) -> silu(gate) * up"""
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """(query, key, cos, sin) -> both after RoPE, in transformers' shapes"""


def choose_kernels(liger: bool, compiled: bool, device: torch.device) -> Kernels:
    if liger:
        if device.type != "cuda":
            raise UserError("liger=true needs a GPU. Remove it.")
        return liger_kernels()
    if compiled:
        formulas: list[Callable[..., Any]] = list(PLAIN_KERNELS)
        return Kernels(*(torch.compile(formula, dynamic=True) for formula in formulas))
    return Kernels(_torch_norm if device.type == "cuda" else _Norm.apply, _Gate.apply, _own_rotate)


def try_kernels(kernels: Kernels, model_config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """How one of them fails or differs from its plain formula, at the model's own sizes."""
    outline, used = outline_of(model_config), family_of(model_config).like_llama
    if not used:
        return None
    width, inner, shape = (
        model_config.hidden_size,
        outline.blocks[0].inner or outline.experts[0].inner,
        outline.attentions[0],
    )
    size, heads = shape.size, [(1, TRIAL_TOKENS, count, shape.size) for count in (shape.heads, shape.shared_heads)]
    angles = trial_inputs([(1, TRIAL_TOKENS, size // 2)], torch.float32)[0].repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def norm(kernels: Kernels, hidden: Tensor, weight: Tensor) -> Tensor:
        return kernels.norm(hidden, weight, model_config.rms_norm_eps)

    def gate(kernels: Kernels, gate: Tensor, up: Tensor) -> Tensor:
        return kernels.gate(gate, up)

    def rotate(kernels: Kernels, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.rotate(query.transpose(1, 2), key.transpose(1, 2), cos.to(query), sin.to(query))

    trials: list[tuple[str, Callable[..., Any], Sequence[tuple[int, ...]]]] = [
        ("RMSNorm", norm, [(1, TRIAL_TOKENS, width), (width,)]),
        ("SwiGLU", gate, [(1, TRIAL_TOKENS, inner)] * 2),
        ("RoPE", rotate, heads),
    ]
    for name, call, shapes in trials:
        inputs = trial_inputs(shapes, dtype)
        if problem := disagreement(partial(call, kernels), partial(call, PLAIN_KERNELS), inputs, device):
            return f"{name}: {problem}"
    return None


def liger_kernels() -> Kernels:
    try:
        norm, gate, rope = (
            importlib.import_module(f"liger_kernel.ops.{name}") for name in ("rms_norm", "swiglu", "rope")
        )
    except ImportError as error:
        raise UserError(f"liger=true needs Liger's kernels ({error}). Run: pip install 'pipetune[liger]'") from error
    offset, in_place = 0.0, False
    return Kernels(
        lambda hidden, weight, eps: norm.LigerRMSNormFunction.apply(hidden, weight, eps, offset, "llama", in_place),
        # These two do overwrite their inputs, but those are outputs that nothing else reads or saves.
        gate.LigerSiLUMulFunction.apply,
        rope.LigerRopeFunction.apply,
    )


def _torch_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """One kernel each way on a GPU. On a CPU it is as many as transformers' own."""
    return nn.functional.rms_norm(hidden, weight.shape, weight, epsilon)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = hidden.float()
        scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (wide * scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (hidden, weight, scale), gradient = ctx.saved_tensors, gradients[0].float()
        normed = hidden * scale
        products = gradient * normed
        along = (products @ weight.float()).unsqueeze(-1)
        for_weight = products.flatten(0, -2).sum(0)
        for_hidden = (gradient * weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(scale)
        return for_hidden.to(hidden.dtype), for_weight.to(weight.dtype), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), gradient = ctx.saved_tensors, gradients[0]
        return torch.ops.aten.silu_backward(gradient * up, gate), nn.functional.silu(gate).mul_(gradient)


def _own_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _Rotation.apply(query, cos, sin), _Rotation.apply(key, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.tables = cos, sin
        return _turn(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.tables
        return _turn(gradients[0], cos, sin, -1), None, None


def _turn(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, turned = heads.shape[-1] // 2, heads * cos
    turned[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-direction)
    turned[..., half:].addcmul_(heads[..., :half], sin[..., half:], value=direction)
    return turned


def _plain_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = hidden.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(hidden.dtype) * weight


def _plain_gate(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up


def _plain_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def turn(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        return heads * cos.unsqueeze(1) + torch.cat([-second, first], dim=-1) * sin.unsqueeze(1)

    return turn(query), turn(key)


PLAIN_KERNELS = Kernels(_plain_norm, _plain_gate, _plain_rotate)
