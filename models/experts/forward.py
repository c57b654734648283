"""The forward pass of transformers' stacked experts, on our grouped matmuls, with any LoRA on them.

The router's weight is applied before the down projection. That is the same by linearity, and the backward pass then
needs the narrow activations and not the wide outputs.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from pipetune.general_util.errors import UserError
from pipetune.models.kernels.matmul import ALIGNMENT
from pipetune.models.lora.linear import ParameterUpdate
from pipetune.models.ops.forwards import replace_forward
from pipetune.models.ops.gradients import LayerGradients
from pipetune.models.parallel.group import Group

from .dispatch import Dispatch
from .grouped import Rows, Segments, Stack, grouped_linear


@dataclass
class ExpertsPass:
    """What one block's experts need besides their module."""

    count: int  # on all ranks together
    group: Group
    gradients: LayerGradients
    updates: dict[str, ParameterUpdate] = field(default_factory=dict)  # by the adapted parameter

    def attach(self, experts: Any) -> None:
        if experts.has_post_expert_norm:
            raise UserError(f"{type(experts).__name__} has a norm after each expert, which pipetune's experts lack.")
        replace_forward(experts, _forward, setup=self)


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, setup: ExpertsPass
) -> Tensor:
    dispatch = Dispatch(top_k_index, setup.count, setup.group)
    rows, weights = dispatch.rows(hidden_states), dispatch.weights(top_k_weights)

    def project(rows: Rows, name: str, bias_factor: Tensor | None = None) -> Tensor:
        stack = Stack(getattr(experts, name), experts.is_transposed)
        outputs = grouped_linear(rows, stack, dispatch.segments, setup.gradients)
        if update := setup.updates.get(name):
            outputs = outputs + _low_rank(rows, update, dispatch.segments)
        if not experts.has_bias:
            return outputs
        bias = nn.functional.embedding(dispatch.expert_of_row, getattr(experts, f"{name}_bias").float())
        return outputs + (bias if bias_factor is None else bias * bias_factor).to(outputs.dtype)

    inner = project(rows, "gate_up_proj" if experts.has_gate else "up_proj")
    if _is_swiglu(experts):
        inner = _WeightedSwiglu.apply(inner, weights)
    else:
        inner = ((experts._apply_gate if experts.has_gate else experts.act_fn)(inner) * weights).to(inner.dtype)
    return dispatch.combine(project(Rows.of(inner), "down_proj", weights))


def _low_rank(rows: Rows, update: ParameterUpdate, segments: Segments) -> Tensor:
    down, up = update.factors()
    missing = -down.shape[1] % ALIGNMENT  # The grouped kernel takes only aligned rows. Zeros change no result.
    down, up = nn.functional.pad(down, (0, 0, 0, missing)), nn.functional.pad(up, (0, missing)).contiguous()
    narrow = grouped_linear(rows, Stack(down), segments) * update.scale
    return grouped_linear(Rows.of(narrow), Stack(up), segments)


def _is_swiglu(experts: Any) -> bool:
    is_usual = experts.has_gate and type(experts)._apply_gate.__name__ == "_default_apply_gate"
    return is_usual and type(experts.act_fn) in (SiLUActivation, nn.SiLU) and not experts.act_fn._forward_hooks


class _WeightedSwiglu(torch.autograd.Function):
    """silu(gate) x up x weight, which saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up, weights)
        gate, up = gate_and_up.chunk(2, dim=1)
        return nn.functional.silu(gate).mul_(up).mul_(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (gate_and_up, weights), gradient = ctx.saved_tensors, gradients[0]
        (gate, up), result = gate_and_up.chunk(2, dim=1), torch.empty_like(gate_and_up)
        for_gate, for_up = result.chunk(2, dim=1)
        torch.mul(nn.functional.silu(gate), gradient, out=for_up)
        for_weights = (for_up * up).sum(1, keepdim=True, dtype=torch.float32).to(weights.dtype)
        for_up.mul_(weights)
        torch.ops.aten.silu_backward.grad_input((gradient * up).mul_(weights), gate, grad_input=for_gate)
        return result, for_weights
