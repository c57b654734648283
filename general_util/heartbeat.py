"""The state that a rank's main thread shares with its watchdog thread, which must not import torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Phase:
    """A flag that is true while any thread is inside `enter`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0

    def __bool__(self) -> bool:
        return self._inside > 0

    @contextmanager
    def enter(self) -> Iterator[None]:
        with self._lock:
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1


class Vitals:
    """A rank's heartbeat and phases, which the watchdog reads, and what the watchdog passes to the rank."""

    def __init__(self) -> None:
        self.progress = 0  # the heartbeat: a counter that rises while the rank makes progress
        self.patient = Phase()  # the stall timeout does not apply
        self.interruptible = Phase()  # a stop request may end the rank at once, with no save
        self.stop_request: str | None = None  # the reason, once a stop has been requested
        self.on_begin: Callable[[], None] = lambda: None
        self.task: Any = None  # the JSON description of a job that is not training
        self.on_result: Callable[[Any], None] = lambda value: None
