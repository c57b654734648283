"""The thread that writes a checkpoint from a snapshot while training goes on."""

import threading
from collections.abc import Callable

from .snapshot import Snapshot
from .writer import Files


class BackgroundWriter:
    """Runs one write at a time, since all share one snapshot. Its methods are for the main thread."""

    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self.snapshot = Snapshot(heartbeat)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a write has been started that `join` has not yet seen end."""
        return self._thread is not None

    def start(self, files: Files, write: Callable[[Files], None]) -> None:
        """Copies the tensors to host memory, and calls `write` with the copies in a thread. None may be pending."""
        copies = self.snapshot.take(files)

        def run() -> None:
            try:
                write(copies)
            except BaseException as error:
                self._failure = error

        self._thread = threading.Thread(target=run, name="writer", daemon=True)
        self._thread.start()

    def join(self, timeout: float | None = None) -> None:
        if self._thread:
            self._thread.join(timeout)
            if not self._thread.is_alive():
                self._thread = None

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._failure:
            raise self._failure
