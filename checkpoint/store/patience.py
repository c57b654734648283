"""The retries of `general_util.retry`, for callers that have a console."""

from collections.abc import Callable
from typing import TypeVar

from pipetune.general_util.console import Console
from pipetune.general_util.remote.retry import FIRST_PAUSE, LONGEST_PAUSE, VARIABLE, patience, pauses, with_retries

__all__ = ["FIRST_PAUSE", "LONGEST_PAUSE", "VARIABLE", "patience", "pauses", "persist"]

T = TypeVar("T")


def persist(action: Callable[[], T], console: Console) -> T:
    return with_retries(action, console.alert)
