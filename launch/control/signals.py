"""Signals as messages, and ending child processes."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import psutil

from .messages import in_background

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a job to stop. SIGHUP stays ignored under nohup."""
    return [one for one in STOP_SIGNALS if one != signal.SIGHUP or signal.getsignal(one) != signal.SIG_IGN]


def describe_signal(number: int) -> str:
    with contextlib.suppress(ValueError):
        return "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
    return f"signal {number}"


class Interrupts:
    """Tells a second Ctrl-C from a copy of the first, which a wrapper such as `timeout` passes on."""

    ECHO_SECONDS = 0.05

    def __init__(self) -> None:
        self.repeated = False
        self._first: float | None = None

    def note(self, number: int) -> None:
        if number == signal.SIGINT:
            self._first = self._first or time.monotonic()
            self.repeated = time.monotonic() - self._first > self.ECHO_SECONDS


def hear_signals(in_thread: Callable[[int], object], in_main_thread: Callable[[int], object]) -> None:
    """Calls `in_thread` at once on each stop signal, and `in_main_thread` when the main thread next runs Python.

    Python runs handlers only on the main thread, which may sit in a collective. So a pipe wakes another thread.
    """
    numbers = stop_signals()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda number, frame: in_main_thread(number))

    def restore_defaults() -> None:
        signal.set_wakeup_fd(-1)  # Otherwise a signal to a forked worker would stop the job.
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    def forward() -> None:
        while True:
            if (number := os.read(reader, 1)[0]) in numbers:
                in_thread(number)

    os.register_at_fork(after_in_child=restore_defaults)
    in_background(forward)


def kill_descendants() -> list[psutil.Process]:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return descendants
