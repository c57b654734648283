"""When a rank did what during a step. On a GPU the marks are events in its queue, so taking one waits for nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from pipetune.engine.parallel.simulator import Kind

Activity = Kind | Literal["exchange", "optimizer"]
"""`exchange` is the summing of gradients among replicas and tied copies, with the wait for the others."""


class Interval(NamedTuple):
    """In seconds since the step began. Between intervals, a rank waits."""

    activity: Activity
    piece: int | None
    batch: int | None
    start: float
    end: float


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._origin: Any = None
        self._marks: list[tuple[Activity, int | None, int | None, Any, Any]] = []

    def restart(self) -> None:
        self._origin, self._marks = self._mark(), []

    @contextmanager
    def timing(self, activity: Activity, piece: int | None = None, batch: int | None = None) -> Iterator[None]:
        start = self._mark()
        with torch.profiler.record_function(activity if piece is None else f"{activity} piece {piece} batch {batch}"):
            yield
        self._marks.append((activity, piece, batch, start, self._mark()))

    def intervals(self) -> list[Interval]:
        """Of the last step, in order."""
        if self._on_gpu and self._marks:
            self._marks[-1][-1].synchronize()
        return [
            Interval(activity, piece, batch, self._seconds(start), self._seconds(end))
            for activity, piece, batch, start, end in self._marks
        ]

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, mark: Any) -> float:
        return self._origin.elapsed_time(mark) / 1000 if self._on_gpu else mark - self._origin
