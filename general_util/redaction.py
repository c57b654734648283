"""The secrets that this process's settings have taken from the environment, and text without them.

They belong to the process and not to a Config, so that no copy of a Config can forget them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

_SHORTEST_REDACTED = 8  # characters. A shorter text, such as 1 or true, would also be found where it is no secret.


class Secret(NamedTuple):
    key: str
    """The dotted setting that holds it."""
    value: Any
    """That setting's value, or a part of its text."""
    interpolation: str
    """What gives the value again, such as `${oc.env:KEY}`."""
    redact: bool = True
    """Whether messages must not show it either. A folder's name may be shown."""


_secrets: list[Secret] = []


def remember(secrets: Iterable[Iterable[Any]]) -> None:
    """Takes Secrets, or what JSON has made of them."""
    _secrets.extend(secret for secret in (Secret(*fields) for fields in secrets) if secret not in _secrets)


def known_secrets() -> list[Secret]:
    """The longest come first, since one may contain another."""
    return sorted(_secrets, key=lambda secret: -len(str(secret.value)))


def redacted(text: str) -> str:
    """The text with each secret's interpolation in place of its value."""
    for secret in known_secrets():
        if secret.redact and isinstance(secret.value, str) and len(secret.value) >= _SHORTEST_REDACTED:
            for spelling in (secret.value, repr(secret.value)[1:-1]):
                text = text.replace(spelling, secret.interpolation)
    return text
