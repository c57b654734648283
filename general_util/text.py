"""Text from users' files, and text for messages."""

from collections.abc import Iterable


def some_of(names: Iterable[str], shown: int = 4) -> str:
    listed = list(names)
    return ", ".join(listed[:shown]) + (f" and {len(listed) - shown} more" if len(listed) > shown else "")
