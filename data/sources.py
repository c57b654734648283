"""From `train_file` or `eval_file` to files, and from a file to numbered rows."""

import codecs
import glob
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..general_util.errors import UserError

MAX_ROW_CHARACTERS = 1 << 26
MAX_NESTING = 64

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
OTHER_FORMATS = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive",
    b"version https://git-lfs": "a Git LFS pointer",
}
JSON_LINES = "Data must be JSON Lines: one JSON object on each line."


class BadRow(Exception):
    """What is wrong with a row, and the remedy. Whoever knows the file and the line adds them."""


class Decimal(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 is not learned as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


@dataclass(frozen=True)
class Source:
    path: Path
    name: str  # as the user knows it
    unit: str = "line"
    reading: str = "jsonl"  # all beyond the bytes that decides how they are read
    notes: tuple[str, ...] = ()  # what was passed over or chosen for the user

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


RawRow = str | BadRow


def read_rows(source: Source) -> Iterator[tuple[int, RawRow]]:
    return read_lines(source)


def find_sources(key: str, patterns: str | Sequence[str], cache_dir: str | None = None) -> list[Source]:
    """The files in the order given, with a glob's matches sorted by name."""
    names = [patterns] if isinstance(patterns, str) else patterns
    if not names:
        raise UserError(f"{key} is an empty list. Name at least one file.")
    return [Source(path, str(path)) for name in names for path in _expand(key, name)]


def _expand(key: str, pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_file():  # before globbing: a real name may hold [ or *
        return [path]
    if "://" in pattern or pattern.startswith("hf:"):
        raise UserError(f"{key}: {pattern} is not a local file. Download it as JSON Lines and give its path.")
    if path.is_dir():
        raise UserError(f"{key}: {pattern} is a folder. Name the files in it, such as '{path / '*.jsonl'}'.")
    if path.exists():
        raise UserError(f"{key}: {pattern} is a pipe or a device. Save the data to a file and give its path.")
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    files = [match for match in matches if not match.is_dir()]
    if not files:
        raise UserError(f"{key}: no file matches {pattern} (the current folder is {Path.cwd()}).")
    return files


def read_lines(source: Source) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered as an editor numbers them."""
    with source.path.open("rb") as raw:
        head = raw.read(32)
    for magic, description in OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{source.name} is {description}. {JSON_LINES}")
    number = 0
    try:
        # Bytes that are not UTF-8 become lone surrogates, which `parse_row` reports with their line.
        with source.path.open(encoding=_encoding(head), errors="surrogateescape") as file:
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARACTERS:
                    raise UserError(f"{source.place(number)}: over {MAX_ROW_CHARACTERS:,} characters. {JSON_LINES}")
                if line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep a mark each
                    yield number, line
    except UnicodeError as error:
        raise UserError(f"{source.place(number + 1)} or later: {error}. Save the file as UTF-8.") from error


def _encoding(head: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if len(head) >= 2 and head[:2].count(0) == 1:  # JSON starts with ASCII, so a zero byte gives UTF-16 away
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise BadRow(f"the field {name!r} appears twice, with different values. Keep one.")
    return fields


# NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=Decimal,
    parse_constant=lambda name: None if name == "NaN" else Decimal(name),
)


def parse_row(line: RawRow) -> dict[str, Any]:
    if isinstance(line, BadRow):
        raise line
    if not _is_unicode(line):
        raise BadRow("not valid UTF-8. Save the file as UTF-8.")
    if line.startswith("["):
        raise BadRow(f"a JSON array. {JSON_LINES} `jq -c '.[]'` converts a file that is one array.")
    try:
        row = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg}, column {error.colno}): {line[:60]!r}. {JSON_LINES}") from error
    except RecursionError as error:
        raise BadRow(f"nested more than {MAX_NESTING} levels deep.") from error
    except ValueError as error:
        raise BadRow("a number has too many digits. Put it in quotes.") from error
    if not isinstance(row, dict):
        raise BadRow(f"{line[:60]!r} is not an object. {JSON_LINES}")
    if line.count("[") + line.count("{") > MAX_NESTING and _too_deep(row):
        raise BadRow(f"nested more than {MAX_NESTING} levels deep.")
    if ("\\ud" in line or "\\uD" in line) and not _is_unicode(json.dumps(row, ensure_ascii=False)):
        raise BadRow("half of a \\uD800-\\uDFFF pair stands alone, as when an emoji is cut in two. Remove it.")
    return row


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        children = (child for value in level for child in (value.values() if isinstance(value, dict) else value))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def spool(rows: Any, source: Source) -> None:
    """Write a hook's rows to the source's path, so that they are checked and cached as a file's are."""
    if not hasattr(rows, "__iter__") and hasattr(rows, "__len__"):  # a torch Dataset, which may never raise IndexError
        rows = map(rows.__getitem__, range(len(rows)))
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        kind = "None" if rows is None else type(rows).__name__
        raise UserError(f"{source.name}: the hook returned {kind}. It must yield or return rows, each a dict.")
    with source.path.open("w", encoding="ascii") as file:
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise UserError(f"{source.place(number)}: expected a dict, got {type(row).__name__}.")
            try:
                line = json.dumps(row, default=_plain)
            except (TypeError, ValueError) as error:
                raise UserError(f"{source.place(number)}: {error}. Yield text, numbers, lists and dicts.") from error
            file.write(line + "\n")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"cannot use a value of type {type(value).__name__}")
