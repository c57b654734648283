"""DeepSpeed's pipeline engines, with a step that equals plain torch's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe.dualpipev import DualPipeVEngine
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import nn

from pipetune.data.batches.loader import MicroBatch
from pipetune.engine import ds_internals as internals
from pipetune.engine.objectives.preference_loss import PreferenceLoss
from pipetune.engine.optimizer import LRSchedule, create_moments
from pipetune.engine.parallel.ds_schedule import StepSchedule
from pipetune.engine.parallel.simulator import Action, Transfer
from pipetune.engine.pipeline.executor import StepExecutor
from pipetune.engine.pipeline.forward_only import add_up
from pipetune.engine.pipeline.stage import Stage
from pipetune.engine.pipeline.timers import StepTimer
from pipetune.engine.run_state import RunState
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import World
from pipetune.models.chunked_head import IGNORED
from pipetune.models.kernels.compiled_linear import redirect_compiled_gradients
from pipetune.models.kernels.deferred_wgrad import Job, WeightGradients, count_hooks, redirect_gradients
from pipetune.models.layers import Block, Embedding

from .checkpoint_io import CheckpointMethods
from .stage_state import StageState


@dataclass(frozen=True)
class TiedWeight:
    """This rank's copy of a tied weight, and the two ranks that have one."""

    parameter: nn.Parameter
    group: torch.distributed.ProcessGroup


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    lr: float
    skipped: bool
    figures: dict[str, float] = field(default_factory=dict)  # the loss's further means


@internals.with_own_instructions
class Engine(CheckpointMethods, PipelineEngine):
    def __init__(
        self,
        stage: Stage,
        optimizer: torch.optim.Optimizer,
        ds_config: dict[str, Any],
        rates: LRSchedule,
        tie: TiedWeight | None,
        stage_state: StageState,
        run_state: RunState,
        world: World,
        console: Console,
    ) -> None:
        self._trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        unhooked = [
            parameter for parameter in self._trained if not count_hooks(parameter)
        ]  # before DeepSpeed adds its own
        super().__init__(
            args=None,
            model=stage,
            optimizer=optimizer,
            mpu=stage.mpu(),
            config=ds_config,
            config_class=DeepSpeedConfig(ds_config, stage.mpu()),
            dist_init_required=False,
        )
        self.rates = rates
        self.tie = tie
        self.stage_state = stage_state
        self.run_state = run_state
        self.world = world
        self.console = console
        self.client_state = {}
        self.references = {}
        self.skipped_on_load = []
        self.uses_zero = self.optimizer is not optimizer
        create_moments(optimizer)
        if self.uses_zero:
            internals.link_moments(self.optimizer)
        stage_state.attach(self.optimizer, optimizer)
        if self.fp16_enabled():
            self.optimizer.loss_scaler.raise_error_at_min_scale = False  # the loop ends a run of skips, and says why
        if not self.is_data_parallel and (not self.uses_zero or isinstance(self.optimizer, BF16_Optimizer)):
            self.pipeline_enable_backward_allreduce = False  # it would only copy every gradient twice
        self.stopwatch = StepTimer(world.device)
        self._gradients = WeightGradients(unhooked, partial(internals.main_gradient, self.optimizer))
        self._held: dict[tuple[int, int], list[Job]] = {}
        self._meanwhile: Callable[[], None] | None = None
        for layer in (layer for piece in stage.pieces() for layer in piece):
            if type(layer) is Embedding:  # inside a user's wrapper, autograd may be used in any way
                redirect_gradients(layer, self._gradients, may_wait=False)
            elif type(layer) is Block and layer.compiled:
                redirect_compiled_gradients(layer, self._gradients)
            elif type(layer) is Block:
                redirect_gradients(layer, self._gradients, may_wait=not layer.recompute)

    def train_step(
        self, batches: list[MicroBatch], supervised: int, meanwhile: Callable[[], None] | None = None
    ) -> StepResult:
        """`supervised` counts the targets of the whole step, on all replicas; for DPO, its pairs.

        `meanwhile` is called when the passes are queued, and a GPU is still busy with them.
        """
        self._meanwhile = meanwhile
        rate = self.rates.rate(self.global_steps)
        for group in self.basic_optimizer.param_groups:
            group["lr"] = rate
        # DeepSpeed takes the mean over micro-batches, then over replicas; this makes it the mean over tokens.
        self.module.loss_fn.factor = self.micro_batches * self.dp_world_size / max(1, supervised)
        loss = self.train_batch(_as_pairs(batches))
        norm = self.get_global_grad_norm()
        return StepResult(float(loss), float(norm), rate, not self.was_step_applied(), self._figures(supervised))

    def _figures(self, count: int) -> dict[str, float]:
        loss_fn = self.module.loss_fn
        if not isinstance(loss_fn, PreferenceLoss):
            return {}
        sums = self.world.channel.sum(add_up(loss_fn.noted, len(loss_fn.figures)))
        loss_fn.noted.clear()
        return {key: total / count for key, total in zip(loss_fn.figures, sums, strict=True) if key != "loss"}

    def summed_loss(self, batches: list[MicroBatch]) -> float:
        """The loss summed over this replica's targets on the stage with the head, and 0 on the others."""
        self.module.loss_fn.factor = 1.0
        losses = self.eval_batch(_as_pairs(batches), reduce_output=None, bcast_loss=False)
        return math.fsum(torch.stack(losses).tolist()) if losses else 0.0

    def try_weights(self, batches: list[MicroBatch]) -> float:
        """Collective. The mean loss, or NaN if a gradient is not finite. Nothing is updated, and no gradient stays."""
        grid, head_loss = self.module.layout.grid, self.module.loss_fn
        own_terms = sum(len(batch.pairs) or batch.supervised for batch in batches)
        (terms,) = self.world.channel.sum([own_terms if grid.stage_of(self.world.rank) == 0 else 0])
        head_loss.factor = 1 / max(1, terms)
        self.module.train()
        for action in self._plan_passes(batches, loss_gradient=1.0).program:
            if isinstance(action, Transfer):
                self.post_transfer(action)
            else:
                self.run_pass(action)
        self._passes.finish()
        total = sum(self._passes.head_results, torch.zeros((), device=self.device))
        for parameter in (parameter for parameter in self._trained if parameter.requires_grad):
            for gradient in (self._gradients.sum_of(parameter), parameter.grad):
                if gradient is not None:
                    total = total + gradient.mul_(0).sum()  # NaN where it was not finite
                    gradient.zero_()
        self._figures(1)  # forgets these passes
        return self.world.channel.sum([total.item()])[0]

    def begin_passes(self) -> StepSchedule:
        """Collective. `train_batch` calls it, and then runs the schedule."""
        pulled = self.micro_batches if self.module.layout.grid.reads_data(self.world.rank) else 0
        batches = [_from_pair(internals.next_batch(self)) for _ in range(pulled)]
        return self._plan_passes(
            batches, (self.optimizer.loss_scale if self.fp16_enabled() else 1) / self.micro_batches
        )

    def _plan_passes(self, batches: list[MicroBatch], loss_gradient: float) -> StepSchedule:
        layout, head_loss = self.module.layout, self.module.loss_fn
        head_loss.gradient_scale = head_loss.factor * loss_gradient
        self._loss_gradient = torch.full((), loss_gradient, dtype=torch.float32, device=self.device)
        head = partial(head_loss.on, gradients=self._gradients)
        self._passes = StepExecutor(self.module, layout.grid, self.world, batches, head)
        self.stopwatch.restart()
        return StepSchedule(layout, len(self._passes), self.stage_id)

    def post_transfer(self, transfer: Transfer) -> None:
        self._passes.transfer(transfer)

    def run_pass(self, work: Action) -> None:
        self._passes.await_input(work)
        with self.stopwatch.timing(*work), self._gradients.collecting():
            if work.kind == "forward":
                self._passes.forward(work)
            elif work.kind == "backward":
                with self._gradients.holding(self.module.layout.grid.split) as jobs:
                    self._passes.backward(work, self._loss_gradient)
                self._held[work.piece, work.batch] = jobs
            else:
                jobs = self._held.pop((work.piece, work.batch))
                while jobs:
                    jobs.pop()()

    def end_passes(self) -> None:
        self._passes.finish()
        self.total_loss = sum(self._passes.head_results, torch.zeros((), device=self.device))
        if self.uses_zero or self.is_data_parallel or not len(self._passes):
            for parameter in self._trained:  # a replica that has had no rows must send the same messages
                if parameter.requires_grad:
                    self._gradients.sum_of(parameter)
        meanwhile, self._meanwhile = self._meanwhile, None
        if meanwhile:
            meanwhile()

    def reduce_tied_gradient(self) -> None:
        if self.tie:
            with self.stopwatch.timing("exchange"):
                torch.distributed.all_reduce(self._gradients.sum_of(self.tie.parameter), group=self.tie.group)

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
        for parameter in trained:
            if not internals.is_excluded_from_norm(parameter):
                # Row by row: a CPU's fp32 norm of millions of numbers is wrong in the fourth digit.
                squares += torch.linalg.vector_norm(parameter.grad, dim=-1).double().square().sum()
        torch.distributed.all_reduce(squares, group=self.grid.get_pipe_parallel_group())
        norm = math.sqrt(squares.item())
        internals.report_norm(self.optimizer, norm, skip=not math.isfinite(norm))
        if not math.isfinite(norm):
            self.zero_grad()  # torch's optimisers pass over parameters that have no gradient
        elif 0 < self.gradient_clipping() < norm + 1e-6:
            for parameter in trained:
                parameter.grad.mul_(self.gradient_clipping() / (norm + 1e-6))

    def clip_fp32_gradients(self) -> None:
        """`before_update` has done it."""


@internals.with_own_instructions
class VEngine(Engine, DualPipeVEngine):
    pass


def _as_pairs(batches: list[MicroBatch]) -> Iterator[tuple[Any, ...]]:
    """(inputs, labels), as DeepSpeed takes them. DPO's have the reference as a third."""
    for batch in batches:
        yield (batch.input_ids, batch.positions), batch.labels, *([] if batch.reference is None else [batch.reference])


def _from_pair(pair: tuple[Any, ...]) -> MicroBatch:
    (input_ids, positions), labels, *reference = pair
    counts = len(labels), int((labels != IGNORED).sum())
    return MicroBatch(input_ids.cpu(), positions.cpu().long(), labels.cpu(), *counts, (), *reference)
