"""Every use of a private DeepSpeed name, each with its reason. A test fails when one of them moves."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import groups
from torch import Tensor, nn
from torch.distributed import ProcessGroup, get_process_group_ranks

from pipetune.engine.parallel.ds_schedule import EndPasses, PostTransfer, RunPass
from pipetune.models.ops.gradients import gradients_in

EXPERTS = "experts"
EXPERT_GROUP = {"moe": True, "name": EXPERTS}
"""What marks an optimiser's parameter group as one of experts."""


class GivenEdges:
    """Mixin for `PipelineModule`, which has no public way to take the cuts between stages."""

    edges: list[int]

    def _partition_layers(self: Any, method: str = "uniform") -> None:
        self.parts = self.edges
        self._set_bounds(self.parts[self.stage_id], self.parts[self.stage_id + 1])


class WithExperts:
    """Mixin for an engine. DeepSpeed looks for its own MoE layers, and otherwise ignores the groups of experts."""

    def _configure_distributed_model(self: Any, model: nn.Module) -> None:
        super()._configure_distributed_model(model)  # type: ignore[misc]
        self.has_moe_layers = any(map(is_expert, model.parameters()))


def register_experts(dividing: ProcessGroup, copies: ProcessGroup) -> None:
    """Gives DeepSpeed the mesh's groups. Its own maker assumes that a stage's ranks are consecutive."""
    groups._EXPERT_PARALLEL_GROUP[EXPERTS], groups._EXPERT_DATA_PARALLEL_GROUP[EXPERTS] = dividing, copies
    groups._EXPERT_PARALLEL_GROUP_RANKS[EXPERTS] = get_process_group_ranks(dividing)
    groups._EXPERT_DATA_PARALLEL_GROUP_RANKS[EXPERTS] = get_process_group_ranks(copies)


def mark_expert(parameter: nn.Parameter) -> None:
    """Sum its gradient, and divide its state, only among the ranks that hold the same experts."""
    vars(parameter).update(allreduce=False, group_name=EXPERTS)


def is_expert(parameter: nn.Parameter) -> bool:
    return not getattr(parameter, "allreduce", True)


def with_own_instructions(engine_class: Any) -> Any:
    """Class decorator. Instructions dispatch through a table of functions, so overriding a method does nothing."""
    stock = engine_class.__bases__[-1]._INSTRUCTION_MAP  # DeepSpeed's class is the last base

    def reduce_gradients(engine: Any) -> None:
        with engine.timer.timing("exchange") if engine.is_data_parallel else nullcontext():
            stock[schedule.ReduceGrads](engine)

    def optimizer_step(engine: Any) -> None:
        engine.await_other_stages()
        with engine.timer.timing("optimizer"):
            engine.before_update()
            stock[schedule.OptimizerStep](engine)

    engine_class._train_schedule = engine_class.begin_passes
    engine_class._INSTRUCTION_MAP = stock | {
        RunPass: engine_class.run_pass,
        PostTransfer: engine_class.post_transfer,
        EndPasses: engine_class.end_passes,
        schedule.ReduceTiedGrads: engine_class.reduce_tied_gradient,
        schedule.ReduceGrads: reduce_gradients,
        schedule.OptimizerStep: optimizer_step,
    }
    return engine_class


def next_batch(engine: Any) -> Any:
    """From the iterator that `train_batch` was given, through any `set_batch_fn`."""
    return engine._next_batch()


def main_gradients(optimizer: Any, parameters: Sequence[Any]) -> list[Tensor]:
    """The fp32 gradients that accumulate over a step, at first zeros. Each optimiser keeps them in another place."""
    if not isinstance(optimizer, BF16_Optimizer):
        return gradients_in(
            "grad_accum" if getattr(optimizer, "use_grad_accum_attribute", False) else "grad", parameters
        )
    for parameter in parameters:
        index = parameter._index_in_param_group
        for group, members in enumerate(optimizer.bf16_groups):
            if index < len(members) and members[index] is parameter:
                optimizer.fp32_groups_has_gradients[group][index] = True
                parameter._hp_grad = optimizer.fp32_groups_gradients[group][index].view(parameter.shape)
    return [parameter._hp_grad for parameter in parameters]


def drop_masters(optimizer: BF16_Optimizer) -> dict[Tensor, Tensor]:
    """Makes this rank's part of the bf16 weights its own master, and returns the fp32 gradient of each such part.

    DeepSpeed's `bf16_master_weights_and_grads` would keep a copy of the weights, and round the gradients' sums.
    """
    gradients = {}
    for group, master in enumerate(optimizer.fp32_groups_flat_partition):
        master.data = optimizer.bf16_partitioned_groups[group][optimizer.real_dp_process_group[group].rank()].data
        gradients[master] = optimizer.fp32_groups_gradient_flat_partition[group]
        # The step would copy the gradient to the master's dtype. This stand-in has that, and takes no memory.
        optimizer.fp32_groups_gradient_flat_partition[group] = master.detach().new_zeros(1).expand(master.shape)
    optimizer._link_all_hp_params()
    return gradients


def link_moments(optimizer: Any) -> None:
    """Let `safe_get_full_optimizer_state` and its setter see moments that no step has made."""
    optimizer._hp_optimizer_states_linked = False
    optimizer._lazy_init_hp_params_optimizer_state()


def report_norm(optimizer: torch.optim.Optimizer, norm: float, skip: bool) -> None:
    """The engine reads these two from its ZeRO optimisers, and from a plain one that has them."""
    vars(optimizer).update(_global_grad_norm=norm, overflow=skip)


def exclude_from_norm(parameter: nn.Parameter) -> None:
    """Keep a tied weight's second copy out of the gradient norm."""
    vars(parameter)["ds_pipe_replicated"] = True


def is_excluded_from_norm(parameter: nn.Parameter) -> bool:
    return getattr(parameter, "ds_pipe_replicated", False)


def mark_split(parameter: nn.Parameter) -> None:
    """Count every tensor-parallel rank's slice in the gradient norm. Other parameters count on the first rank alone."""
    vars(parameter)["tensor_model_parallel"] = True


def is_split(parameter: nn.Parameter) -> bool:
    return getattr(parameter, "tensor_model_parallel", False)


def whole_shape(parameter: nn.Parameter) -> torch.Size:
    """ZeRO-3 leaves a parameter empty between its uses."""
    return getattr(parameter, "ds_shape", parameter.shape)


def is_being_gathered(parameter: Any) -> bool:
    """Whether ZeRO-3 has begun to prefetch the parameter, and nothing has waited for it yet."""
    return parameter.ds_status is ZeroParamStatus.INFLIGHT


def flat_masters(optimizer: Any) -> list[Tensor]:
    """What ZeRO-3 hands the torch optimiser in a step. Outside one, that has no parameters."""
    return optimizer.fp32_partitioned_groups_flat


def own_fragment(parameter: Any, moment: str | None) -> Tensor:
    """A view of this replica's part of a master or a moment. The public getters make a copy on the device."""
    return parameter._hp_mapping.get_hp_fragment(moment)
