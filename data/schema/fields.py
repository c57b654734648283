"""Access to a row's fields, and decoding of the values that a file format has stored as text."""

import ast
import json
import re
import warnings
from typing import Any

from pipetune.data.formats.rows import MAX_NESTING, QUOTED_CHARACTERS, BadRow, Decimal

MAX_PYTHON_CHARACTERS = 1 << 22  # Python's parser needs a hundred times the text's size in memory
MAX_FIELDS_NAMED = 20
_STRING_OR_GAP = re.compile(r"""(["'])(?:(?!\1)[^\\]|\\.)*+\1?|\}(?=\s+\{)""")


class Fields:
    """An object's fields by case-insensitive name, with a record of the unused ones. A null is a missing field."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.names = list(values)
        self.unused = {name: value for name, value in values.items() if value is not None}
        self._spellings: dict[str, list[str]] = {}
        for name in self.unused:
            self._spellings.setdefault(name.strip().lower(), []).append(name)
        self._values = dict(self.unused)

    def __contains__(self, name: str) -> bool:
        return name.strip().lower() in self._spellings

    def filled(self, name: str) -> bool:
        """Whether the field is present and is not an empty cell. `name` is in lower case."""
        return name in self._spellings and any(self._values[each] != "" for each in self._spellings[name])

    def take(self, name: str) -> Any:
        """The field's value, or None. The field then counts as used."""
        if name not in self._values:
            spellings = self._spellings.get(name.strip().lower())
            if spellings is None:
                return None
            if len(spellings) > 1:
                raise BadRow(f"the fields {spellings[0]!r} and {spellings[1]!r} could both be {name!r}. Rename one.")
            name = spellings[0]
        self.unused.pop(name, None)
        return self._values[name]

    def has_any(self, names: frozenset[str]) -> bool:
        """Whether any of these fields is present. `names` are in lower case."""
        return not names.isdisjoint(self._spellings)

    def peek(self, name: str) -> Any:
        """The field's value, without counting the field as used."""
        spellings = self._spellings.get(name.strip().lower())
        return self._values[spellings[0]] if spellings else None

    def is_unused(self, name: str) -> bool:
        """Whether the field is filled and not yet taken. `name` is in lower case."""
        return self.filled(name) and any(each in self.unused for each in self._spellings[name])

    def take_first(self, *names: str) -> Any:
        for name in names:
            if name in self._spellings:
                return self.take(name)
        return None

    def describe(self) -> str:
        return (
            ", ".join(
                repr(name) + ("" if name in self._values else " (null)") for name in self.names[:MAX_FIELDS_NAMED]
            )
            or "none"
        )


def has_extra_fields(message: dict[str, Any]) -> bool:
    """Whether a message has more than a role and a content, or a content part more than a type and a text."""
    return len(message) > 2


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return value.spelling
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"{name} must be text or a number, not {json.dumps(value, default=repr)[:QUOTED_CHARACTERS]}.")


def as_objects(value: Any, name: str, example: str) -> list[dict[str, Any]]:
    value = from_cell(value, name)
    # `datasets` stores a sequence of objects as an object of lists.
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(value, entry, strict=True)) for entry in zip(*columns, strict=True)]
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise BadRow(f"{name} must be a list of objects such as {example}.")
    return value


def from_cell(value: Any, name: str) -> Any:
    """Decodes a list that a table's cell holds as text: in JSON, or in Python's notation, as pandas writes it."""
    try:
        return from_json(value, name)
    except BadRow as problem:
        if not isinstance(problem.__cause__, json.JSONDecodeError) or len(value) > MAX_PYTHON_CHARACTERS:
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                return from_json(json.dumps(ast.literal_eval(_with_commas(value))), name)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise problem from None


def _with_commas(text: str) -> str:
    """Adds the commas between objects that NumPy does not print. `datasets` writes its lists to CSV that way."""
    return _STRING_OR_GAP.sub(lambda found: "}," if found[0][0] == "}" else found[0], text)


def from_json(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        decoded = json.loads(value, parse_float=Decimal)
        json.dumps(decoded, ensure_ascii=False).encode()
    except RecursionError as error:
        raise BadRow(f"{name} is nested more than {MAX_NESTING} levels deep.") from error
    except ValueError as error:
        raise BadRow(f"{name} is text that is not valid JSON: {value[:QUOTED_CHARACTERS]!r}.") from error
    level = [decoded]
    for _ in range(MAX_NESTING):
        if not (level := [child for each in level for child in children(each) if isinstance(child, dict | list)]):
            return decoded
    raise BadRow(f"{name} is nested more than {MAX_NESTING} levels deep.")


def children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
