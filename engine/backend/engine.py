"""DeepSpeed's pipeline engines, with a step that equals plain torch's."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe.dualpipev import DualPipeVEngine
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import nn

from pipetune.data.batches.loader import MicroBatch
from pipetune.engine import ds_internals
from pipetune.engine.lr_schedule import LRSchedule
from pipetune.engine.optimizer import create_moments, spec_of
from pipetune.engine.parallel.ds_schedule import StepSchedule
from pipetune.engine.parallel.simulator import Action, Transfer
from pipetune.engine.pipeline.executor import StepExecutor
from pipetune.engine.pipeline.stage import Stage
from pipetune.engine.run_state import RunState
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import World
from pipetune.models.layers.ends import LayerIO
from pipetune.models.ops.gradients import Job, count_hooks, run_jobs
from pipetune.models.ops.loss import IGNORED

from .base import StepResult, TrainingEngine
from .stage_state import StageState

CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


@dataclass(frozen=True)
class TiedWeight:
    """This rank's copy of a tied weight or of a split block's, and the two ranks that have one."""

    parameter: nn.Parameter
    group: torch.distributed.ProcessGroup


@ds_internals.with_own_instructions
class Engine(TrainingEngine, ds_internals.WithExperts, PipelineEngine):
    def __init__(
        self,
        stage: Stage,
        optimizer: torch.optim.Optimizer,
        ds_config: dict[str, Any],
        lr_schedule: LRSchedule,
        tie: TiedWeight | None,
        stage_state: StageState,
        run_state: RunState,
        world: World,
        console: Console,
        split_weights: Sequence[TiedWeight] = (),
    ) -> None:
        self._trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # These have no hook of a user's. DeepSpeed is about to add its own.
        unhooked = [parameter for parameter in self._trained if not count_hooks(parameter)]
        super().__init__(
            args=None,
            model=stage,
            optimizer=optimizer,
            mpu=stage.mpu(),
            config=ds_config,
            config_class=DeepSpeedConfig(ds_config, stage.mpu()),
            dist_init_required=False,
        )
        self.tie = tie
        self._copied = [*([tie] if tie else []), *split_weights]
        self.uses_zero = self.optimizer is not optimizer
        if not spec_of(optimizer).has_masters:
            vars(optimizer)["main_gradients"] = ds_internals.drop_masters(self.optimizer)
        create_moments(optimizer)
        if self.uses_zero:
            ds_internals.link_moments(self.optimizer)
        self._join_run(lr_schedule, stage_state, run_state, world, console)
        if not self.is_data_parallel and (not self.uses_zero or isinstance(self.optimizer, BF16_Optimizer)):
            self.pipeline_enable_backward_allreduce = False  # it would only copy every gradient twice
        self._gradients = stage.gradients
        self._gradients.track(unhooked, partial(ds_internals.main_gradients, self.optimizer))
        self._deferred: dict[tuple[int, int], list[Job]] = {}
        self._meanwhile: Callable[[], None] | None = None

    @property
    def stage(self) -> Stage:
        return self.module

    def _step(
        self, batches: list[MicroBatch], denominator: int, meanwhile: Callable[[], None] | None = None
    ) -> StepResult:
        self._meanwhile, rate = meanwhile, self._set_rate()
        # DeepSpeed takes the mean over micro-batches, then over copies; this factor replaces both.
        self.module.loss_fn.factor = self.micro_batches * self.dp_world_size / max(1, denominator)
        loss = self.train_batch(_as_tuples(batches))
        norm = self.get_global_grad_norm()
        return StepResult(float(loss), float(norm), rate, not self.was_step_applied(), self._metrics(denominator))

    def try_weights(self, batches: list[MicroBatch], denominator: int) -> float:
        self.module.loss_fn.factor = 1 / max(1, denominator)
        self.module.train()
        for item in self._prepare_passes(batches, loss_gradient=1.0).program:
            if isinstance(item, Transfer):
                self.post_transfer(item)
            else:
                self.run_pass(item)
        self._executor.finish()
        probe = torch.zeros((), device=self.device)
        for parameter in (parameter for parameter in self._trained if parameter.requires_grad):
            for gradient in (self._gradients.main_gradient(parameter), parameter.grad):
                if gradient is not None:
                    probe += gradient.mul_(0).sum()  # NaN where it was not finite
                    gradient.zero_()
        return self._loss_unless_broken(self._own_loss(), probe)

    def _own_loss(self) -> torch.Tensor:
        return sum(self._executor.head_results, torch.zeros((), device=self.device))

    def begin_passes(self) -> StepSchedule:
        """Collective. `train_batch` calls it, and then runs the schedule."""
        pulled = self.micro_batches if self.module.layout.grid.reads_data(self.world.rank) else 0
        batches = [_from_tuple(*ds_internals.next_batch(self)) for _ in range(pulled)]
        return self._prepare_passes(
            batches, (self.optimizer.loss_scale if self.fp16_enabled() else 1) / self.micro_batches
        )

    def _prepare_passes(self, batches: list[MicroBatch], loss_gradient: float) -> StepSchedule:
        layout, head_loss = self.module.layout, self.module.loss_fn
        head_loss.step_sums.clear()
        head_loss.gradient_scale = head_loss.factor * loss_gradient
        self._loss_gradient = torch.full((), loss_gradient, dtype=torch.float32, device=self.device)
        head = partial(head_loss.on, gradients=self._gradients)
        self._executor = StepExecutor(self.module, layout.grid, self.world, batches, head)
        self.timer.restart()
        schedule = StepSchedule(layout, len(self._executor), self.stage_id)
        self._following = dict(itertools.pairwise(item for item in schedule.program if isinstance(item, Action)))
        return schedule

    def post_transfer(self, transfer: Transfer) -> None:
        self._executor.transfer(transfer)

    def run_pass(self, action: Action) -> None:
        if (following := self._following.get(action)) and following.kind == "backward":
            self._executor.before_backward(following)
        self._executor.await_input(action)
        with self.timer.timing(*action), self._gradients.collecting():
            if action.kind == "forward":
                self._executor.forward(action)
            elif action.kind == "backward":
                with self._gradients.deferring(self.module.layout.grid.defers_wgrad) as jobs:
                    self._executor.backward(action, self._loss_gradient)
                self._deferred[action.chunk, action.batch] = jobs
            else:
                run_jobs(self._deferred.pop((action.chunk, action.batch)))

    def end_passes(self) -> None:
        self._executor.finish()
        self.total_loss = self._own_loss() / self.module.layout.grid.context  # Each slice has the whole loss.
        if self.uses_zero or self.is_data_parallel or not len(self._executor):
            for parameter in self._trained:  # a replica that has had no rows must send the same messages
                if parameter.requires_grad:
                    self._gradients.main_gradient(parameter)
        self._sum_unsplit_gradients()
        meanwhile, self._meanwhile = self._meanwhile, None
        if meanwhile:
            meanwhile()

    def _sum_unsplit_gradients(self) -> None:
        """A tensor-parallel rank has only its own tokens' or heads' part of the gradient of a weight that all hold."""
        tensor = self.module.groups.tensor
        unsplit = [each for each in self._trained if each.requires_grad and not ds_internals.is_split(each)]
        if tensor.size > 1 and unsplit:
            gradients = list(map(self._gradients.main_gradient, unsplit))
            with self.timer.timing("exchange"):
                sums = tensor.sum_(torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, total in zip(gradients, sums.split(list(map(torch.numel, gradients))), strict=True):
                gradient.copy_(total.view_as(gradient))

    def reduce_tied_gradient(self) -> None:
        if self._copied:
            with self.timer.timing("exchange"):
                for weight in self._copied:
                    torch.distributed.all_reduce(self._gradients.main_gradient(weight.parameter), group=weight.group)

    def await_other_stages(self) -> None:
        """The gradient's norm would wait for them anyway, but then that would count as the optimiser's time."""
        if self.is_pipe_parallel:
            torch.distributed.all_reduce(torch.zeros(1, device=self.device), group=self.grid.get_pipe_parallel_group())

    def before_update(self) -> None:
        """Without ZeRO, DeepSpeed clips by one stage's norm and applies non-finite gradients."""
        if self.uses_zero:
            return
        trained = [parameter for parameter in self.module.parameters() if parameter.grad is not None]
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        experts = self.module.groups.experts
        for parameter in trained:
            counts_here = ds_internals.is_split(parameter) or self.module.groups.tensor.index == 0
            counts_here = counts_here and (ds_internals.is_expert(parameter) or experts.index == 0)
            if counts_here and not ds_internals.is_excluded_from_norm(parameter):
                # Row by row: a CPU's fp32 norm of millions of numbers is wrong in the fourth digit.
                squares += torch.linalg.vector_norm(parameter.grad, dim=-1).double().square().sum()
        torch.distributed.all_reduce(squares, group=self.grid.get_model_parallel_group())
        norm = math.sqrt(experts.sum_(squares).item())
        ds_internals.report_norm(self.optimizer, norm, skip=not math.isfinite(norm))
        if not math.isfinite(norm):
            self.zero_grad()  # torch's optimisers pass over parameters that have no gradient
        elif 0 < self.gradient_clipping() < norm + CLIP_EPSILON:
            for parameter in trained:
                parameter.grad.mul_(self.gradient_clipping() / (norm + CLIP_EPSILON))

    def clip_fp32_gradients(self) -> None:
        """`before_update` has done it."""


@ds_internals.with_own_instructions
class VEngine(Engine, DualPipeVEngine):
    pass


def _as_tuples(batches: list[MicroBatch]) -> Iterator[tuple[Any, ...]]:
    """(inputs, labels), as DeepSpeed takes them, and then the named extra tensors if there are any."""
    for batch in batches:
        pair = (batch.input_ids, batch.positions), batch.labels
        yield (*pair, batch.extras) if batch.extras else pair


def _from_tuple(inputs: LayerIO, labels: torch.Tensor, extras: dict[str, torch.Tensor] | None = None) -> MicroBatch:
    (input_ids, positions), supervised = inputs, int((labels != IGNORED).sum())
    return MicroBatch(input_ids.cpu(), positions.cpu().long(), labels.cpu(), len(labels), supervised, (), extras or {})
