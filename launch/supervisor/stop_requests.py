"""Stop requests that reach the supervisor, which passes them on to the ranks."""

import contextlib
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from pipetune.general_util.errors import Stopped, UserError
from pipetune.launch.control.signals import Interrupts, describe_signal, stop_signals
from pipetune.launch.control.stop_file import StopFile

_POLL_SECONDS = 0.1


class StopRequests:
    def __init__(self, output_dir: str | None, of_sweep: StopFile | None = None) -> None:
        self._output_dir, self._of_sweep = output_dir, of_sweep
        self._signals: list[int] = []
        self.interrupts = Interrupts()
        self._handlers: dict[int, Any] = {}
        self._file: StopFile | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python gives other threads no signals.
            self._handlers = {number: signal.signal(number, self._note) for number in stop_signals()}
        if self._output_dir:
            with contextlib.suppress(UserError):  # This host may run no rank. A rank reports the fault itself.
                self._file = StopFile(self._output_dir)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._file:
            self._file.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signals.append(number)
        self.interrupts.note(number)

    def stop_reason(self) -> str | None:
        if self._signals:
            return describe_signal(self._signals[0])
        return StopFile.REASON if any(file and file.requested() for file in (self._file, self._of_sweep)) else None

    def raise_if_stopped(self) -> None:
        if reason := self.stop_reason():
            raise Stopped(f"Stopped by {reason} before the ranks started.")

    def pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.raise_if_stopped()
            time.sleep(_POLL_SECONDS)
