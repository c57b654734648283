"""Putting the element-wise kernels into transformers' modules, which keep their classes' names and parameters."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from pipetune.models.arch.families import FAMILIES

from .elementwise import Kernels

ROTATE = "pipetune_rotate"
_KINDS = {
    (family.module, family.name + {"norm": "RMSNorm", "gate": "MLP", "rotate": "Attention"}[kind]): kind
    for family in FAMILIES.values()
    for kind in family.like_llama
}


class _FusedNorm(nn.Module):
    kernels: Kernels
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.kernels.norm(hidden_states, self.weight, self.variance_epsilon)


class _FusedMlp(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        watched = any(
            part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
            for part in (self.act_fn, self.gate_proj, self.up_proj)
        )
        if watched or type(self.act_fn) not in (SiLUActivation, nn.SiLU):
            return super().forward(x)
        return self.down_proj(self.kernels.gate(self.gate_proj(x), self.up_proj(x)))


def fuse(module: nn.Module, kernels: Kernels) -> None:
    """What a user has replaced or subclassed stays as it is."""
    for child in module.modules():
        kind = _KINDS.get((type(child).__module__, type(child).__name__))
        if kind == "rotate":
            _let_tables_rotate(sys.modules[type(child).__module__])
        elif kind:
            original: type = type(child)
            child.__class__ = _mixed(_FusedNorm if kind == "norm" else _FusedMlp, original)
            vars(child).update(kernels=kernels)


def with_kernel(tables: tuple[Tensor, Tensor], kernels: Kernels) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines, marked so that transformers' attention applies them with our kernel."""
    setattr(tables[0], ROTATE, kernels.rotate)
    return tables


@functools.cache
def _mixed(mixin: type, original: type) -> type:
    return type(original.__name__, (mixin, original), {"__module__": __name__})


@functools.cache
def _let_tables_rotate(modelling: Any) -> None:
    """Attention calls a function of its Python module. Unmarked tables, as other models have, go the old way."""
    original: Callable[..., Any] = modelling.apply_rotary_pos_emb

    @functools.wraps(original)
    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any, **options: Any) -> Any:
        if hasattr(cos, ROTATE) and not rest and not options:
            return getattr(cos, ROTATE)(q, k, cos, sin)
        return original(q, k, cos, sin, *rest, **options)

    modelling.apply_rotary_pos_emb = apply
