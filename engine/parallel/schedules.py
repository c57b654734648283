"""The order of each stage's work under each schedule."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from deepspeed.runtime.pipe import schedule as stock

from .simulator import Action, Duration, Kind, Order, Program, Route, simulate, with_transfers

Schedule = Literal["1f1b", "dualpipev", "zero_bubble"]


class ChunkCost(NamedTuple):
    """Of one micro-batch, in any unit. `weights` is the part of the backward pass that may wait."""

    forward: float
    backward: float
    weights: float


ChunkCosts = tuple[ChunkCost, ...]


def route_of(schedule: Schedule, stages: int) -> Route:
    return Route(stages, folded=schedule != "1f1b")


def duration_under(schedule: Schedule, costs: ChunkCosts) -> Duration:
    def duration(work: Action) -> float:
        cost = costs[work.piece]
        unsplit = work.kind == "backward" and schedule != "zero_bubble"
        return getattr(cost, work.kind) + cost.weights * unsplit

    return duration


@functools.lru_cache(64)
def build_orders(schedule: Schedule, stages: int, batches: int, costs: ChunkCosts) -> list[Order]:
    if schedule == "1f1b":
        return [_one_forward_one_backward(stages, stage, batches) for stage in range(stages)]
    dualpipev = [_dualpipev(stages, stage, batches) for stage in range(stages)]
    if schedule == "dualpipev":
        return list(dualpipev)
    # No one rule is best for all costs, so the simulator picks. The first option wins where little can wait.
    route, duration = route_of(schedule, stages), duration_under(schedule, costs)
    options: list[list[Order]] = [[list(_with_weights_at_once(order)) for order in dualpipev]]
    options += [_Greedy(route, batches, duration, rule).orders() for rule in _RULES]
    return min(options, key=lambda orders: makespan(route, orders, duration))


@functools.lru_cache(64)
def build_programs(schedule: Schedule, stages: int, batches: int, costs: ChunkCosts) -> list[Program]:
    orders = build_orders(schedule, stages, batches, costs)
    return with_transfers(route_of(schedule, stages), orders, duration_under(schedule, costs))


def makespan(route: Route, orders: list[Order], duration: Duration, travel: float = 0.0) -> float:
    return max((span.end for span in simulate(route, orders, duration, travel).values()), default=0.0)


def _one_forward_one_backward(stages: int, stage: int, batches: int) -> Order:
    kinds: dict[type, Kind] = {stock.ForwardPass: "forward", stock.BackwardPass: "backward"}
    order, done = [], Counter[Kind]()
    for step in stock.TrainSchedule(batches, stages, stage) if batches else []:
        for kind in (kinds[type(command)] for command in step if type(command) in kinds):
            order.append(Action(kind, stage, done[kind]))
            done[kind] += 1
    return order


def _dualpipev(stages: int, stage: int, batches: int) -> Order:
    """DeepSpeed's order needs 2 x stages micro-batches. With fewer, the others' turns are left out."""
    kinds: dict[type, Kind] = {stock.ForwardPass: "forward", stock.BackwardPass: "backward"}
    padded, pieces = max(batches, 2 * stages), Route(stages, folded=True).pieces_of(stage)
    return [
        Action(kinds[type(command)], pieces[command.phase], command.buffer_id % padded)
        for step in stock.DualPipeVSchedule(padded, stages, stage)
        for command in step
        if type(command) in kinds and command.buffer_id % padded < batches
    ]


def _with_weights_at_once(order: Order) -> Iterator[Action]:
    for work in order:
        yield work
        if work.kind == "backward":
            yield work._replace(kind="weights")


class _Rule(NamedTuple):
    ranking: tuple[tuple[Kind, int], ...]  # of a kind on the way out (0) or back (1); weights fill the gaps
    patience: float  # a stage waits this share of some work's time for work that ranks higher
    tapered: bool  # later stages take in fewer micro-batches on the way out


_RULES = (
    _Rule((("forward", 1), ("forward", 0), ("backward", 1), ("backward", 0)), 0.3, tapered=True),
    _Rule((("backward", 1), ("forward", 1), ("forward", 0), ("backward", 0)), 0.3, tapered=True),
    _Rule((("forward", 1), ("backward", 1), ("forward", 0), ("backward", 0)), 0.0, tapered=False),
)


class _Greedy:
    """A zero-bubble V (Qi et al., "Zero Bubble Pipeline Parallelism"), by list scheduling.

    A stage holds a micro-batch of a piece from its forward pass to its weight gradients, and at most 2 x stages of
    them. One of those places is kept for the way back, which therefore always gets through.
    """

    def __init__(self, route: Route, batches: int, duration: Duration, rule: _Rule) -> None:
        self._route, self._batches, self._duration, self._rule = route, batches, duration, rule
        self._orders: list[list[Action]] = [[] for _ in range(route.stages)]
        self._free = [0.0] * route.stages
        self._ends: dict[Action, float] = {}
        self._done = Counter[tuple[Kind, int]]()

    def orders(self) -> list[Order]:
        stages = range(self._route.stages)
        choices = [self._choose(stage) for stage in stages]
        while True:
            stage = min(stages, key=lambda stage: choices[stage][0])
            start, work = choices[stage]
            if work is None:
                return list(self._orders)
            self._orders[stage].append(work)
            self._ends[work] = self._free[stage] = start + self._duration(work)
            self._done[work.kind, work.piece] += 1
            for near in stages[max(0, stage - 1) : stage + 2]:
                choices[near] = self._choose(near)

    def _choose(self, stage: int) -> tuple[float, Action | None]:
        pieces = self._route.pieces_of(stage)
        ranked = [(kind, pieces[way]) for kind, way in self._rule.ranking] + [("weights", piece) for piece in pieces]
        options = [option for kind, piece in ranked if (option := self._next(stage, kind, piece))]
        if instant := [option for option in options if option[1].kind == "weights" and not self._duration(option[1])]:
            return instant[0]
        if not options:
            return math.inf, None
        start, first = min(options, key=lambda option: option[0])
        return next(option for option in options if option[0] <= start + self._rule.patience * self._duration(first))

    def _next(self, stage: int, kind: Kind, piece: int) -> tuple[float, Action] | None:
        work = Action(kind, piece, self._done[kind, piece])
        needed = self._route.before(work)
        if work.batch == self._batches or (needed and needed not in self._ends):
            return None
        if kind == "forward" and not self._has_room(stage, piece):
            return None
        return max(self._free[stage], self._ends[needed] if needed else 0.0), work

    def _has_room(self, stage: int, piece: int) -> bool:
        out, back = (self._done["forward", own] - self._done["weights", own] for own in self._route.pieces_of(stage))
        places = self._route.pieces
        return out + back < places and (piece != stage or out < places - 1 - stage * self._rule.tapered)
