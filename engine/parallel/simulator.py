"""The schedule simulator: when each stage runs its actions, and where its sends and receives go.

A schedule gives each stage an order of actions. An action can start when its stage is free and the one action whose
result it takes has ended, so playing all orders as early as possible gives every start and end time. The planner takes
the last end as the time of a step. An order that cannot be played is a deadlock, and is refused here.

The same times order the messages. All stages post their sends and receives by the simulated end of the action that a
message carries. That is one total order, so links that block and carry one message at a time, as NCCL's do, cannot
deadlock. If the real times differ from the simulated ones, the step is slower but still ends.

The collectives inside a pass add no risk. They join ranks of one stage and one replica, which run the same program, so
such a group acts as a single stage in that order.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["forward", "backward", "weights"]


class Action(NamedTuple):
    """One pass of one micro-batch through one model chunk. `weights` computes the deferred weight gradients."""

    kind: Kind
    chunk: int
    batch: int


class Transfer(NamedTuple):
    """One end of the message that carries the result of `action`."""

    kind: Literal["send", "receive"]
    action: Action


class TimeSpan(NamedTuple):
    start: float
    end: float


Order = Sequence[Action]
Program = list[Action | Transfer]
Duration = Callable[[Action], float]


@dataclass(frozen=True)
class Route:
    """The way of a micro-batch through the stages: straight, round them several times, or out and back in a V."""

    stages: int
    v_shaped: bool
    rounds: int = 1

    @property
    def chunks_per_stage(self) -> int:
        return 2 if self.v_shaped else self.rounds

    @property
    def crossings(self) -> int:
        """How often a micro-batch's forward pass goes from one stage to another."""
        return sum(self.stage_of(chunk) != self.stage_of(chunk + 1) for chunk in range(self.chunks - 1))

    @property
    def chunks(self) -> int:
        return self.stages * self.chunks_per_stage

    def stage_of(self, chunk: int) -> int:
        return min(chunk, 2 * self.stages - 1 - chunk) if self.v_shaped else chunk % self.stages

    def chunks_of(self, stage: int) -> list[int]:
        return [stage, self.chunks - 1 - stage] if self.v_shaped else list(range(stage, self.chunks, self.stages))

    def before(self, action: Action) -> Action | None:
        """The action whose result this one takes."""
        kind, chunk, batch = action
        if kind == "forward":
            return Action(kind, chunk - 1, batch) if chunk else None
        if kind == "weights":
            return Action("backward", chunk, batch)
        return Action("forward", chunk, batch) if chunk == self.chunks - 1 else Action(kind, chunk + 1, batch)

    def receiver(self, action: Action) -> int | None:
        """The stage that needs the action's result, if that is another one."""
        chunk = action.chunk + {"forward": 1, "backward": -1, "weights": 0}[action.kind]
        if not 0 <= chunk < self.chunks or self.stage_of(chunk) == self.stage_of(action.chunk):
            return None
        return self.stage_of(chunk)


def simulate(route: Route, orders: Sequence[Order], duration: Duration, latency: float = 0.0) -> dict[Action, TimeSpan]:
    """Each action's start and end, in an order that respects the dependencies. A message takes `latency`."""
    spans: dict[Any, TimeSpan] = {}
    # The micro-batch changes none of this. A deep pipeline plays millions of actions while it is planned.
    lanes: dict[tuple[Kind, int], tuple[tuple[Kind, int] | None, float]] = {}
    for kind, chunk in itertools.product(get_args(Kind), range(route.chunks)):
        first = route.before(Action(kind, chunk, 0))
        is_sent = first and route.stage_of(first.chunk) != route.stage_of(chunk)
        lanes[kind, chunk] = (first.kind, first.chunk) if first else None, latency if is_sent else 0.0
    queues, free = [deque(order) for order in orders], [0.0] * route.stages
    while any(queues):
        done = len(spans)
        for stage, queue in enumerate(queues):
            while queue:
                kind, chunk, batch = action = queue[0]
                (needed, delay), start = lanes[kind, chunk], free[stage]
                if needed:
                    if not (span := spans.get((*needed, batch))):
                        break
                    start = max(start, span.end + delay)
                free[stage] = start + duration(queue.popleft())
                spans[action] = TimeSpan._make((start, free[stage]))
        if len(spans) == done:
            raise ValueError(f"the stages wait for each other at {[queue[0] for queue in queues if queue]}")
    return spans


def with_transfers(route: Route, orders: Sequence[Order], duration: Duration) -> list[Program]:
    """A send follows its action at once. A receive is posted before the action during which the message is due."""
    spans = simulate(route, orders, duration)
    due = {action: place for place, action in enumerate(sorted(spans, key=lambda action: spans[action].end))}
    incoming: list[deque[Action]] = [deque() for _ in orders]
    lanes = itertools.product(get_args(Kind), range(route.chunks))
    receivers = {(kind, chunk): route.receiver(Action(kind, chunk, 0)) for kind, chunk in lanes}
    for action in due:
        if (receiver := receivers[action.kind, action.chunk]) is not None:
            incoming[receiver].append(action)
    programs: list[Program] = []
    for order, expected in zip(orders, incoming, strict=True):
        program: Program = []
        for action in order:
            while expected and due[expected[0]] < due[action]:
                program.append(Transfer._make(("receive", expected.popleft())))
            program.append(action)
            if receivers[action.kind, action.chunk] is not None:
                program.append(Transfer._make(("send", action)))
        programs.append(program)
    return programs


def forward_orders(route: Route, batches: int) -> list[Order]:
    """The orders for scoring. With no backward pass, micro-batches advance like a wave."""
    wave = [Action("forward", chunk, batch) for batch in range(batches) for chunk in range(route.chunks)]
    if route.rounds > 1:  # A group of one micro-batch for each stage fills the loop.
        wave.sort(key=lambda action: (action.batch // route.stages, action.chunk, action.batch))
    else:
        wave.sort(key=lambda action: (action.chunk + action.batch * route.chunks_per_stage, action.batch))
    return [[action for action in wave if route.stage_of(action.chunk) == stage] for stage in range(route.stages)]
