"""Access to a row's fields, and to their values as text or as objects."""

import json
from typing import Any

from pipetune.data.formats.rows import QUOTED_CHARACTERS, BadRow, Decimal
from pipetune.general_util.text import counted

from .cells import from_cell
from .paths import follow, spell

MAX_FIELDS_NAMED = 20


class Fields:
    """An object's fields by case-insensitive name, with a record of the unused ones. A null is a missing field.

    A name with dots that no field has is a path. The field that a path is taken from is not read again as a whole.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self.names = list(values)
        self.unused = {name: value for name, value in values.items() if value is not None}
        self._spellings: dict[str, list[str]] = {}
        for name in self.unused:
            self._spellings.setdefault(name.strip().lower(), []).append(name)
        self._values = dict(self.unused)
        self._row = values

    def __contains__(self, name: str) -> bool:
        return name.strip().lower() in self._spellings or ("." in name and follow(self._row, name)[2])

    def filled(self, name: str) -> bool:
        """Whether the field is present and is not an empty cell. `name` is in lower case."""
        return name in self._spellings and any(self._values[each] != "" for each in self._spellings[name])

    def take(self, name: str) -> Any:
        """The field's value, or None. The field then counts as used."""
        if name not in self._values:
            spellings = self._spellings.get(name.strip().lower())
            if spellings is None:
                return self._take_path(name) if "." in name else None
            if len(spellings) > 1:
                raise BadRow(f"the fields {spellings[0]!r} and {spellings[1]!r} could both be {name!r}. Rename one.")
            name = spellings[0]
        self.unused.pop(name, None)
        return self._values[name]

    def _take_path(self, path: str) -> Any:
        steps, value, is_whole = follow(self._row, path)
        if not is_whole:
            return None
        root = str(steps[0])
        self.unused.pop(root, None)
        self._values.pop(root, None)
        self._spellings.pop(root.strip().lower(), None)
        return value

    def last_name(self, name: str) -> str:
        """A field's own name, or the last step of a path."""
        return name if name.strip().lower() in self._spellings else name.rpartition(".")[2]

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
        return _describe(self._row)

    def describe_lack(self, name: str) -> str:
        """What the row has in place of this field or path, as a clause."""
        steps, value, _ = follow(self._row, name)
        if not steps:
            return f"the row's fields are {self.describe()}"
        if isinstance(value, dict):
            return f"the fields of {spell(steps)} are {_describe(value)}"
        if isinstance(value, list):
            nulls = f", {value.count(None):,} of them null" if None in value else ""
            return f"{spell(steps)} is a list of {counted(len(value), 'item')}{nulls}, counted from 0"
        as_json = ", nor one in valid JSON" if isinstance(value, str) else ""
        return f"{spell(steps)} is {repr(value)[:QUOTED_CHARACTERS]}, which is no object or list{as_json}"


def _describe(values: dict[str, Any]) -> str:
    shown = list(values.items())[:MAX_FIELDS_NAMED]
    return ", ".join(repr(name) + (" (null)" if value is None else "") for name, value in shown) or "none"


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
