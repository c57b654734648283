"""Telling whether the messages already say what a field says."""

import json
import re
from typing import Any

from .cells import children
from .fields import as_text

MIN_UNMISTAKABLE = 40  # a text of this many characters does not occur in another by chance
# Thai, Chinese, Japanese and their neighbours write no spaces, so a match may start or end between their letters.
_LETTER = r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff]"
_INSIDE_A_WORD = re.compile(rf"(?<={_LETTER}){_LETTER}|(?<=\d)\.\d|(?<=\d\.)\d")


def says(said: str, text: str) -> bool:
    """Whether `said` has the text as whole words, with any white space between them."""
    said, text = " ".join(said.split()), " ".join(text.split())
    start = said.find(text)
    while start >= 0 and len(text) < MIN_UNMISTAKABLE:
        if not (_INSIDE_A_WORD.match(said, start) or _INSIDE_A_WORD.match(said, start + len(text))):
            break
        start = said.find(text, start + 1)
    return start >= 0


def texts_in(value: Any) -> list[str]:
    if isinstance(value, dict) and "content" in value:  # a message, whose role is no part of what is said
        return texts_in(value["content"])
    return [value] if isinstance(value, str) else [text for child in children(value) for text in texts_in(child)]


def says_all(said: str, value: Any) -> bool:
    """Whether `said` has each text and number of a field's value."""
    pieces = [piece for piece in _pieces(value) if piece.strip()]
    return bool(pieces) and all(says(said, piece) for piece in pieces)


def _pieces(value: Any) -> list[str]:
    # Beside a text, an object's numbers are ids and scores.
    if isinstance(value, dict) and (texts := texts_in(value)):
        return texts
    if isinstance(value, dict | list):
        return [piece for child in children(value) for piece in _pieces(child)]
    if value is None:
        return []
    return [as_text(value, "") if isinstance(value, str | int | float) else json.dumps(value, default=str)]
