"""The one retry policy for S3, the hub and the instance metadata: exponential backoff until progress stops."""

import math
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pipetune.general_util.errors import PipetuneError, UserError

T = TypeVar("T")
Warn = Callable[[str], object]

VARIABLE = "PIPETUNE_S3_PATIENCE"
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 30.0
LONGEST_ASKED_PAUSE = 330.0  # the hub counts requests in windows of five minutes

_jitter = random.Random()  # not the global generator, whose state is part of the run
_alert: Warn | None = None


class Throttled(PipetuneError):
    """A refusal in which the server says how many seconds to wait."""

    def __init__(self, message: str, seconds: float = 0.0) -> None:
        super().__init__(message)
        self.seconds = seconds


def warn_through(alert: Warn) -> None:
    """Sends later warnings to `alert`. A rank passes its console's, because its stderr leads to its log."""
    global _alert
    _alert = alert


def warn(text: str) -> None:
    if _alert:
        _alert(text)
    else:
        print(f"warning: {text}", file=sys.stderr, flush=True)


def patience() -> float:
    """The retry timeout: the seconds without progress after which a job that has nothing else to do gives up."""
    text = os.environ.get(VARIABLE) or "60"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UserError(f"{VARIABLE} is {text!r}. Set it to a number of seconds, or unset it.")
    return seconds


def pauses() -> Iterator[float]:
    """Yields the backoff's pauses in seconds, which double up to a limit and have jitter."""
    pause = FIRST_PAUSE
    while True:
        yield pause * _jitter.uniform(0.5, 1)
        pause = min(2 * pause, LONGEST_PAUSE)


class Progress:
    """The progress of one task over its attempts, which decides how long it may still be retried.

    The clock starts at the first failure. It stands still while bytes move, and starts afresh when a file arrives for
    the first time. Pauses always count, so a file that breaks off again and again is given up in the end.
    """

    def __init__(self) -> None:
        self.arrived: set[str] = set()
        self._pauses = pauses()
        self._deadline: float | None = None
        self._began = self._moved = time.monotonic()

    def begin_attempt(self) -> None:
        self._began = self._moved = time.monotonic()

    def note_bytes(self) -> None:
        self._moved = time.monotonic()

    def note_file(self, name: str) -> None:
        if name not in self.arrived:
            self.arrived.add(name)
            self._pauses, self._deadline = pauses(), None

    def note_failure(self) -> float:
        """Returns the seconds that are left for further attempts."""
        now = time.monotonic()
        self._deadline = now + patience() if self._deadline is None else self._deadline + self._moved - self._began
        return self._deadline - now

    def next_pause(self) -> float:
        return next(self._pauses)


def with_retries(action: Callable[[], T], alert: Warn = warn, progress: Progress | None = None) -> T:
    """Calls `action` again while it raises a PipetuneError other than a UserError. It may report to `progress`."""
    progress, warned = progress or Progress(), False
    while True:
        progress.begin_attempt()
        try:
            return action()
        except UserError:
            raise
        except PipetuneError as error:
            if (left := progress.note_failure()) <= 0:
                raise
            if not warned:
                alert(f"{error} Trying again until nothing has arrived for {patience():g} s ({VARIABLE}).")
                warned = True
            asked = min(error.seconds, LONGEST_ASKED_PAUSE) if isinstance(error, Throttled) else 0.0
            time.sleep(asked + min(progress.next_pause(), left))
