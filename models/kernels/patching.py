"""Putting the element-wise kernels into transformers' modules."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from pipetune.models.arch.families import FAMILIES

from .elementwise import Kernels
from .forwards import replace_forward
from .recomputation import cheaply

ROTATE = "pipetune_rotate"
_KINDS = {
    (family.module, family.name + {"norm": "RMSNorm", "gate": "MLP", "rotate": "Attention"}[kind]): kind
    for family in FAMILIES.values()
    for kind in family.like_llama
}


def _norm(norm: Any, hidden_states: Tensor, kernels: Kernels) -> Tensor:
    return cheaply(kernels.norm, hidden_states, norm.weight, norm.variance_epsilon)


def _norm_of_heads(norm: Any, hidden_states: Tensor, kernels: Kernels) -> Tensor:
    """Its result cannot be made again: Liger's RoPE overwrites it, unseen by autograd."""
    return kernels.norm(hidden_states, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, x: Tensor, kernels: Kernels) -> Tensor:
    """A user's hook would miss the activation, or see a tensor that the kernel overwrites."""
    has_hooks = any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        for part in (mlp.act_fn, mlp.gate_proj, mlp.up_proj)
    )
    if has_hooks or type(mlp.act_fn) not in (SiLUActivation, nn.SiLU):
        return type(mlp).forward(mlp, x)
    return mlp.down_proj(cheaply(kernels.gate, mlp.gate_proj(x), mlp.up_proj(x)))


def fuse(module: nn.Module, kernels: Kernels) -> None:
    """Gives the norms, MLPs and RoPE under `module` the kernels. What a user has replaced or subclassed stays."""
    for path, child in module.named_modules():
        kind = _KINDS.get((type(child).__module__, type(child).__name__))
        if kind == "rotate":
            _let_tables_rotate(sys.modules[type(child).__module__])
        elif kind == "norm" and path.endswith(("q_norm", "k_norm")):
            replace_forward(child, _norm_of_heads, kernels=kernels)
        elif kind:
            replace_forward(child, _norm if kind == "norm" else _mlp, kernels=kernels)


def with_kernel(tables: tuple[Tensor, Tensor], kernels: Kernels) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines, marked so that transformers' attention applies them with our kernel."""
    setattr(tables[0], ROTATE, kernels.rotate)
    return tables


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
