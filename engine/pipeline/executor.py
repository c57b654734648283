"""One stage's passes over some micro-batches, and the messages between them.

Messages travel while the stage computes. Their sizes are agreed on beforehand, between CPUs, so nothing is padded and
the host never waits for the device.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipetune.data.batches.loader import MicroBatch
from pipetune.engine.parallel.layout import Grid
from pipetune.engine.parallel.simulator import Action, Route, Transfer
from pipetune.general_util.distributed import World
from pipetune.models.attention.packed import Boundaries
from pipetune.models.chunked_head import IGNORED, Targets
from pipetune.models.layers import LayerIO

from .stage import Stage

OPEN_SENDS = 4  # each keeps its tensors


@dataclass(frozen=True)
class _Load:
    """What this stage has of a micro-batch, on the device."""

    boundaries: Boundaries
    inputs: LayerIO | None
    targets: Targets | None


class StepExecutor:
    """Making one is collective. It leaves out micro-batches that have no target, and numbers the others from 0."""

    def __init__(
        self,
        stage: Stage,
        grid: Grid,
        world: World,
        batches: Sequence[MicroBatch],
        head: Callable[[LayerIO, Targets], Tensor],
    ) -> None:
        self.route = Route(grid.stages, grid.folded)
        self.head_results: list[Tensor] = []
        self._stage, self._device, self._head = stage, world.device, head
        own, replica = grid.stage_of(world.rank), grid.replica_of(world.rank)
        self._own = own
        self._ranks = [grid.rank_of(other, replica) for other in range(grid.stages)]
        self._loads = self._load(batches, grid, world)
        self._results: dict[Action, tuple[Tensor, ...]] = {}
        self._graphs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._receives: dict[Action, list[Any]] = {}
        self._sends: deque[tuple[list[Any], list[Tensor]]] = deque()

    def __len__(self) -> int:
        return len(self._loads)

    def transfer(self, transfer: Transfer) -> None:
        """Only posts it."""
        if transfer.kind == "send":
            self._send(transfer.work)
        else:
            self._receive(transfer.work)

    def await_input(self, work: Action) -> None:
        if needed := self.route.before(work):
            for request in self._receives.pop(needed, []):
                request.wait()

    def forward(self, work: Action) -> None:
        load, needed = self._loads[work.batch], self.route.before(work)
        if needed:
            hidden, positions = self._results.pop(needed)
            inputs = hidden.requires_grad_(torch.is_grad_enabled()), positions
        else:
            assert load.inputs
            inputs = load.inputs
        outputs = self._stage(inputs, self.route.pieces_of(self._own).index(work.piece), load.boundaries)
        if work.piece == self.route.pieces - 1:
            assert load.targets
            output = self._head(outputs, load.targets)
            self.head_results.append(output.detach())
        else:
            output = outputs[0]
            self._results[work] = output.detach(), outputs[1]
        if torch.is_grad_enabled():
            self._graphs[work.piece, work.batch] = inputs[0], output

    def backward(self, work: Action, loss_gradient: Tensor) -> None:
        first, output = self._graphs.pop((work.piece, work.batch))
        is_last = work.piece == self.route.pieces - 1
        (gradient,) = [loss_gradient] if is_last else self._results.pop(work._replace(piece=work.piece + 1))
        if output.requires_grad:  # the first piece may be frozen
            output.backward(gradient)
        if work.piece:
            self._results[work] = (torch.zeros_like(first) if first.grad is None else first.grad,)

    def finish(self) -> None:
        self._close_sends(0)

    def _load(self, batches: Sequence[MicroBatch], grid: Grid, world: World) -> list[_Load]:
        has_inputs, has_labels = self._own == 0, self._own == grid.head_stage
        views = world.channel.gather(
            (
                [Boundaries.from_positions(batch.positions).lengths for batch in batches if has_inputs],
                [bool((batch.labels != IGNORED).any()) for batch in batches if has_labels],
            )
        )
        lengths, has_targets = views[self._ranks[0]][0], views[self._ranks[grid.head_stage]][1]
        loads = []
        for index in (index for index, wanted in enumerate(has_targets) if wanted):
            inputs = targets = None
            if has_inputs:
                inputs = self._upload(batches[index].input_ids), self._upload(batches[index].positions)
            if has_labels:
                batch = batches[index]
                found = Targets.of(batch.labels, batch.positions, batch.reference)
                targets = Targets(*(self._upload(part) for part in found if part is not None))
            offsets = self._upload(torch.tensor([0, *lengths[index]]).cumsum(0, dtype=torch.int32))
            loads.append(_Load(Boundaries(lengths[index], offsets), inputs, targets))
        return loads

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor if self._device.type == "cpu" else tensor.pin_memory().to(self._device, non_blocking=True)

    def _send(self, work: Action) -> None:
        receiver = self.route.receiver(work)
        assert receiver is not None
        parts = [part.contiguous() for part in self._results.pop(work)]
        self._stage.check_message(parts, sum(self._loads[work.batch].boundaries.lengths))
        self._sends.append(([dist.isend(part, self._ranks[receiver]) for part in parts], parts))
        self._close_sends(OPEN_SENDS)

    def _receive(self, work: Action) -> None:
        tokens = sum(self._loads[work.batch].boundaries.lengths)
        forms = self._stage.message_forms(tokens)[: 2 if work.kind == "forward" else 1]
        parts = self._results[work] = tuple(
            torch.empty(shape, dtype=kind, device=self._device) for shape, kind in forms
        )
        self._receives[work] = [dist.irecv(part, self._ranks[self.route.stage_of(work.piece)]) for part in parts]

    def _close_sends(self, left_open: int) -> None:
        while len(self._sends) > left_open:
            for request in self._sends[0][0]:
                request.wait()
            self._sends.popleft()
