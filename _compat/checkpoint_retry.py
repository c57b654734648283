"""The released form of `with_retries`, which took a console."""

from collections.abc import Callable
from typing import TypeVar

from pipetune.general_util.console import Console
from pipetune.general_util.remote.retry import with_retries

T = TypeVar("T")


def persist(action: Callable[[], T], console: Console) -> T:
    return with_retries(action, console.alert)
