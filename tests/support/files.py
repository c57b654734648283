"""Reading data files as far as their rows, with no tokenizer."""

import json

from pipetune.data.formats.rows import BadRow, parse_row
from pipetune.data.sources.resolve import find_sources, read_rows


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def rows_in(sources):
    """A bad row is given as its message, with its place."""
    rows = []
    for source in sources:
        for number, row in read_rows(source):
            try:
                rows.append(parse_row(row))
            except BadRow as problem:
                rows.append(f"{source.place(number)}: {problem}")
    return rows


def notes_of(sources):
    return "\n".join(note for source in sources for note in source.notes)


def saved(path, content):
    """The sources of a file that has this text or these bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return find_sources("train_file", str(path))
