"""What a rank's work and its watcher thread tell each other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Phase:
    """A state that holds while any thread is inside it."""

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
    def __init__(self) -> None:
        self.progress = 0  # only whether it has changed matters
        self.patient = Phase()
        self.interruptible = Phase()
        self.stop_request: str | None = None
        self.on_begin: Callable[[], None] = lambda: None
        self.task: Any = None
        self.on_result: Callable[[Any], None] = lambda value: None
