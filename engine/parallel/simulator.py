"""When each stage does its work, and where its sends and receives go between the pieces of work."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["forward", "backward", "weights"]


class Action(NamedTuple):
    """One pass over one micro-batch. Pieces are the model's consecutive runs of layers."""

    kind: Kind
    piece: int
    batch: int


class Transfer(NamedTuple):
    """One end of the message that carries the result of `work`."""

    kind: Literal["send", "receive"]
    work: Action


class TimeSpan(NamedTuple):
    start: float
    end: float


Order = Sequence[Action]
Program = list[Action | Transfer]
Duration = Callable[[Action], float]


@dataclass(frozen=True)
class Route:
    """The way of a micro-batch through the stages: straight, or out and back."""

    stages: int
    folded: bool

    @property
    def pieces(self) -> int:
        return self.stages * (2 if self.folded else 1)

    def stage_of(self, piece: int) -> int:
        return min(piece, 2 * self.stages - 1 - piece)

    def pieces_of(self, stage: int) -> list[int]:
        return [stage, self.pieces - 1 - stage] if self.folded else [stage]

    def before(self, work: Action) -> Action | None:
        """The work whose result this one takes."""
        if work.kind == "forward":
            return work._replace(piece=work.piece - 1) if work.piece else None
        if work.kind == "weights":
            return work._replace(kind="backward")
        is_last = work.piece == self.pieces - 1
        return work._replace(kind="forward") if is_last else work._replace(piece=work.piece + 1)

    def receiver(self, work: Action) -> int | None:
        """The stage that needs the result, if that is another one."""
        piece = work.piece + {"forward": 1, "backward": -1, "weights": 0}[work.kind]
        if not 0 <= piece < self.pieces or self.stage_of(piece) == self.stage_of(work.piece):
            return None
        return self.stage_of(piece)


def simulate(route: Route, orders: Sequence[Order], duration: Duration, travel: float = 0.0) -> dict[Action, TimeSpan]:
    """Each stage works through its order as early as it can. Keys come after all that they wait for."""
    spans: dict[Action, TimeSpan] = {}
    queues, free = [deque(order) for order in orders], [0.0] * route.stages
    while any(queues):
        done = len(spans)
        for stage, queue in enumerate(queues):
            while queue and ((needed := route.before(queue[0])) is None or needed in spans):
                work, start = queue.popleft(), free[stage]
                if needed:
                    start = max(start, spans[needed].end + travel * (route.stage_of(needed.piece) != stage))
                free[stage] = start + duration(work)
                spans[work] = TimeSpan(start, free[stage])
        if len(spans) == done:
            raise ValueError(f"the stages wait for each other at {[queue[0] for queue in queues if queue]}")
    return spans


def with_transfers(route: Route, orders: Sequence[Order], duration: Duration) -> list[Program]:
    """A send follows its work at once, and a receive is posted before the work during which the message is due.

    All stages post their transfers in one common order, that of the simulated times. So even links that block and
    take one message at a time, as NCCL's do, cannot deadlock, whatever the real times are.
    """
    spans = simulate(route, orders, duration)
    due = {work: place for place, work in enumerate(sorted(spans, key=lambda work: spans[work].end))}
    incoming: list[deque[Action]] = [deque() for _ in orders]
    for work in due:
        if (receiver := route.receiver(work)) is not None:
            incoming[receiver].append(work)
    programs: list[Program] = []
    for order, expected in zip(orders, incoming, strict=True):
        program: Program = []
        for work in order:
            while expected and due[expected[0]] < due[work]:
                program.append(Transfer("receive", expected.popleft()))
            program.append(work)
            if route.receiver(work) is not None:
                program.append(Transfer("send", work))
        programs.append(program)
    return programs


def forward_orders(route: Route, batches: int) -> list[Order]:
    """Without a backward pass, micro-batches advance like a wave."""
    wave = [Action("forward", piece, batch) for batch in range(batches) for piece in range(route.pieces)]
    wave.sort(key=lambda work: (work.piece + work.batch * route.pieces // route.stages, work.batch))
    return [[work for work in wave if route.stage_of(work.piece) == stage] for stage in range(route.stages)]
