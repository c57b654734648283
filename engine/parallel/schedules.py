"""The order of each stage's actions under each schedule.

`1f1b` gives a stage one model chunk. After a warm-up, the stage alternates a forward and a backward pass. `dualpipev`
gives it two chunks, one on the way out and one on the way back, which shrinks the bubble and doubles the messages. Both
orders are read from DeepSpeed's schedules.

`zero_bubble` has the same V, and splits each backward pass in two (Qi et al., "Zero Bubble Pipeline Parallelism"). The
input gradient is urgent, since the chunk before waits for it. Nothing waits for the weight gradients, so they fill the
gaps, at the price of keeping their activations until then. Real chunks have unequal costs, for which no fixed order is
best. So list scheduling builds an order under each of a few priority rules, and the simulator picks the shortest.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Literal, NamedTuple, get_args

from deepspeed.runtime.pipe import schedule as stock

from .simulator import Action, Duration, Kind, Order, Program, Route, simulate, with_transfers

Schedule = Literal["1f1b", "dualpipev", "zero_bubble"]

OPEN_SENDS = 4
"""The sends that a stage may have in flight. Each keeps its tensors alive."""


class ChunkCost(NamedTuple):
    """A chunk's cost for one micro-batch. `weights` is the part of the backward pass that can be deferred."""

    forward: float
    backward: float
    weights: float


ChunkCosts = tuple[ChunkCost, ...]


def route_of(schedule: Schedule, stages: int) -> Route:
    return Route(stages, v_shaped=schedule != "1f1b")


def duration_under(schedule: Schedule, costs: ChunkCosts) -> Duration:
    def duration(action: Action) -> float:
        cost = costs[action.chunk]
        if action.kind == "backward" and schedule != "zero_bubble":
            return cost.backward + cost.weights
        return getattr(cost, action.kind)

    return duration


@functools.lru_cache(64)
def build_orders(schedule: Schedule, stages: int, batches: int, costs: ChunkCosts) -> list[Order]:
    if schedule == "1f1b":
        return [_one_forward_one_backward(stages, stage, batches) for stage in range(stages)]
    dualpipev = [_dualpipev(stages, stage, batches) for stage in range(stages)]
    if schedule == "dualpipev":
        return list(dualpipev)
    # The first option wins where little can be deferred, as under LoRA.
    route, duration = route_of(schedule, stages), duration_under(schedule, costs)
    options: list[list[Order]] = [[list(_with_weights_at_once(order)) for order in dualpipev]]
    options += [_Greedy(route, batches, duration, rule).orders() for rule in _RULES]
    return min(options, key=lambda orders: makespan(route, orders, duration))


@functools.lru_cache(64)
def build_programs(schedule: Schedule, stages: int, batches: int, costs: ChunkCosts) -> list[Program]:
    orders = build_orders(schedule, stages, batches, costs)
    return with_transfers(route_of(schedule, stages), orders, duration_under(schedule, costs))


def makespan(route: Route, orders: list[Order], duration: Duration, latency: float = 0.0) -> float:
    return max((span.end for span in simulate(route, orders, duration, latency).values()), default=0.0)


@functools.lru_cache(256)
def _one_forward_one_backward(stages: int, stage: int, batches: int) -> Order:
    kinds: dict[type, Kind] = {stock.ForwardPass: "forward", stock.BackwardPass: "backward"}
    order, done = [], Counter[Kind]()
    for step in stock.TrainSchedule(batches, stages, stage) if batches else []:
        for kind in (kinds[type(command)] for command in step if type(command) in kinds):
            order.append(Action(kind, stage, done[kind]))
            done[kind] += 1
    return order


@functools.lru_cache(256)
def _dualpipev(stages: int, stage: int, batches: int) -> Order:
    """DeepSpeed's order needs 2 x stages micro-batches. With fewer, the others' turns are left out."""
    kinds: dict[type, Kind] = {stock.ForwardPass: "forward", stock.BackwardPass: "backward"}
    padded, chunks = max(batches, 2 * stages), Route(stages, v_shaped=True).chunks_of(stage)
    return [
        Action(kinds[type(command)], chunks[command.phase], command.buffer_id % padded)
        for step in stock.DualPipeVSchedule(padded, stages, stage)
        for command in step
        if type(command) in kinds and command.buffer_id % padded < batches
    ]


def _with_weights_at_once(order: Order) -> Iterator[Action]:
    for action in order:
        yield action
        if action.kind == "backward":
            yield action._replace(kind="weights")


class _Rule(NamedTuple):
    priorities: tuple[tuple[Kind, int], ...]  # highest first: a kind and a leg of the V; weight gradients come last
    lookahead: float  # a stage waits this share of a ready action's time for one of higher priority
    tapered: bool  # later stages take in fewer micro-batches on the way out


_OUT, _BACK = 0, 1
_RULES = (
    _Rule((("forward", _BACK), ("forward", _OUT), ("backward", _BACK), ("backward", _OUT)), 0.3, tapered=True),
    _Rule((("backward", _BACK), ("forward", _BACK), ("forward", _OUT), ("backward", _OUT)), 0.3, tapered=True),
    _Rule((("forward", _BACK), ("backward", _BACK), ("forward", _OUT), ("backward", _OUT)), 0.0, tapered=False),
)


@dataclass(slots=True)
class _Lane:
    """One chunk's actions of one kind. They take the micro-batches in turn."""

    kind: Kind
    chunk: int
    duration: float
    ends: list[float] = field(default_factory=list)  # by micro-batch, so far
    needs: list[float] | None = None  # the ends of the actions whose results they take


class _Greedy:
    """List scheduling: the stage that can start first takes its action of highest priority.

    A chunk keeps a micro-batch's activations from the forward pass to the weight gradients. A stage may keep 2 x stages
    such sets, about the memory of 1F1B's first stage. One of them is reserved for the way back, which therefore never
    blocks.
    """

    def __init__(self, route: Route, batches: int, duration: Duration, rule: _Rule) -> None:
        self._route, self._batches, self._rule = route, batches, rule
        firsts = [Action(kind, chunk, 0) for kind in get_args(Kind) for chunk in range(route.chunks)]
        lanes = {first: _Lane(first.kind, first.chunk, duration(first)) for first in firsts}
        for first, lane in lanes.items():
            lane.needs = lanes[needed].ends if (needed := route.before(first)) else None
        self._ranked, self._held = [], []
        for stage in range(route.stages):
            chunks = route.chunks_of(stage)
            ranked = [(kind, chunks[leg]) for kind, leg in rule.priorities] + [("weights", chunk) for chunk in chunks]
            self._ranked.append([lanes[Action(kind, chunk, 0)] for kind, chunk in ranked])
            self._held.append(
                [lanes[Action(kind, chunk, 0)].ends for chunk in chunks for kind in ("forward", "weights")]
            )
        self._free = [0.0] * route.stages

    def orders(self) -> list[Order]:
        stages = range(self._route.stages)
        orders: list[list[Action]] = [[] for _ in stages]
        starts, chosen = map(list, zip(*map(self._choose, stages), strict=True))
        while lane := chosen[stage := starts.index(min(starts))]:
            orders[stage].append(Action(lane.kind, lane.chunk, len(lane.ends)))
            self._free[stage] = starts[stage] + lane.duration
            lane.ends.append(self._free[stage])
            for near in stages[max(0, stage - 1) : stage + 2]:
                starts[near], chosen[near] = self._choose(near)
        return list(orders)

    def _choose(self, stage: int) -> tuple[float, _Lane | None]:
        """The stage's next action, by its lane, and when that starts."""
        free, limit = self._free[stage], self._route.chunks
        began_out, ended_out, began_back, ended_back = map(len, self._held[stage])
        has_room = began_out - ended_out + began_back - ended_back < limit
        has_room_out = began_out - ended_out < limit - 1 - (stage if self._rule.tapered else 0)
        options = []
        for lane in self._ranked[stage]:
            batch = len(lane.ends)
            if batch >= (self._batches if lane.needs is None else len(lane.needs)):
                continue
            if lane.kind == "forward" and not (has_room and (has_room_out or lane.chunk != stage)):
                continue
            options.append((free if lane.needs is None else max(free, lane.needs[batch]), lane))
            if lane.kind == "weights" and not lane.duration:
                return options[-1]
        if not options:
            return math.inf, None
        start, first = min(options, key=itemgetter(0))
        return next(option for option in options if option[0] <= start + self._rule.lookahead * first.duration)
