"""Reading prompts from the command line, from data files and from stdin. Rows need no reply."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetune.data.formats import detection
from pipetune.data.formats.rows import BadRow, parse_row
from pipetune.data.schema.fields import Fields, as_text
from pipetune.data.schema.preference import PROMPTS, side_names
from pipetune.data.schema.reading import Reading, read_row, without
from pipetune.data.schema.shapes import EXCHANGES, LATER_EXCHANGES, SHAREGPT_FIELDS, Conversation, Text
from pipetune.data.schema.token_rows import IGNORE, Tokens
from pipetune.data.schema.tool_calls import with_decoded_arguments, with_text_arguments
from pipetune.data.sources.resolve import Source, find_sources, read_rows
from pipetune.general_util.config.schema import Columns, Config
from pipetune.general_util.errors import UserError
from pipetune.general_util.text import counted

STDIN = "-"
_MOST_FIELDS_SHOWN = 20
_PAIRS = EXCHANGES + LATER_EXCHANGES
_WHOLE_ROWS = ("input_ids", "messages", *SHAREGPT_FIELDS, "instances")


@dataclass(frozen=True)
class Prompt:
    """One prompt: messages, a text to continue, or token ids. It travels to the ranks as JSON."""

    place: str
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    needs_template: bool = False
    text: str | None = None
    input_ids: list[int] | None = None
    reference: str | None = None
    documents: list[dict[str, Any]] | None = None
    switches: dict[str, Any] | None = None

    def conversation(self) -> Conversation:
        messages = _with_calls(self.messages or [], lambda call: with_decoded_arguments(call, self.place))
        return Conversation(messages, [], self.tools, self.needs_template, documents=self.documents)

    @property
    def shown(self) -> str | list[int] | None:
        """The prompt as it is printed with its answer. Of a conversation, that is the last message."""
        return self.messages[-1]["content"] if self.messages else self.text or self.input_ids


def _with_calls(messages: list[dict[str, Any]], change: Callable[[Any], Any]) -> list[dict[str, Any]]:
    return [
        message | {"tool_calls": [*map(change, message["tool_calls"])]} if "tool_calls" in message else message
        for message in messages
    ]


def typed_prompt(text: str, place: str) -> Prompt:
    if not text.strip():
        raise UserError(f"{place} is empty. Give the text to answer.")
    return Prompt(place, [{"role": "user", "content": text}])


def read_prompts(patterns: Sequence[str], config: Config, warn: Callable[[str], None]) -> list[Prompt]:
    prompts = []
    with tempfile.TemporaryDirectory(prefix="pipetune-prompts-") as folder:
        for pattern in patterns:
            sources = [_stdin(Path(folder))] if pattern == STDIN else find_sources("--input", pattern, config.cache_dir)
            found = [prompt for source in sources for prompt in _of_source(source, config, warn)]
            if not found:
                name = "stdin" if pattern == STDIN else pattern
                raise UserError(f"There are no prompts in {name}. Give --prompt TEXT, or --input with a file of them.")
            prompts += found
    return prompts


def _stdin(folder: Path) -> Source:
    path = folder / "stdin"
    with path.open("wb") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
    try:
        found, _ = detection.detect(path, "stdin.txt")  # With this name, the fallback format is plain text.
    except UserError as error:
        raise UserError(str(error).replace("stdin.txt", "stdin")) from error
    return Source(path, "stdin", found.unit, found)


def _of_source(source: Source, config: Config, warn: Callable[[str], None]) -> Iterator[Prompt]:
    is_text = source.format.kind == detection.TEXT
    for note in () if is_text else source.notes:
        warn(note)
    skipped, unused = [], dict[str, None]()
    for number, row in read_rows(source):
        try:
            values = parse_row(row)
            if is_text:  # The reader gives documents, but here each line is a prompt.
                lines = enumerate(values["text"].split("\n"), number)
                yield from (typed_prompt(line, source.place(at)) for at, line in lines if line.strip())
                continue
            fields, reading = _normalise(without(values, config.columns.ignore), config.columns)
            yield from [_prompt(part, source.place(number)) for part in reading.parts]
            unused |= dict.fromkeys(name for name, value in fields.unused.items() if value != "")
        except BadRow as problem:
            if config.bad_rows != "skip":
                raise UserError(f"{source.place(number)}: {problem} To skip such rows: bad_rows=skip.") from problem
            skipped.append(f"{source.place(number)}: {problem}")
    if skipped:
        warn(f"Skipped {counted(len(skipped), 'row')}. The first is {skipped[0]}")
    if unused:
        warn(
            f"these fields of {source.name} are in no prompt: {', '.join(map(repr, list(unused)[:_MOST_FIELDS_SHOWN]))}"
        )


def _normalise(values: dict[str, Any], columns: Columns) -> tuple[Fields, Reading]:
    """Reads a row as training does. A row without a reply is given an empty one for that."""
    fields = Fields(values)
    prompt, reply = columns.prompt, columns.completion
    if not reply and (sides := side_names(fields)) and fields.filled(sides[1]):
        if prompt or any(map(fields.filled, PROMPTS)):  # It is read as DPO reads it, to get the same prompt.
            pair = read_row(fields, prompt, None, pairs=True)
            return fields, pair._replace(parts=pair.parts[:1])
        reply = sides[0]
    if prompt or reply:
        replies = [reply] if reply else [name for _, name in _PAIRS if name != prompt]
        if not any(name in fields for name in replies):
            values = values | {replies[0]: ""}
    elif not any(map(fields.filled, _WHOLE_ROWS)) and not any(fields.filled(a) and b in fields for a, b in _PAIRS):
        # Of the shapes that share a prompt field, the last reads most, such as Dolly's context or Orca's system_prompt.
        if reply_names := [name for asked, name in dict(_PAIRS).items() if fields.filled(asked)]:
            values = {name: value for name, value in values.items() if name.strip().lower() != "text"}
            values[reply_names[0]] = ""
        elif not fields.filled("text"):
            raise BadRow(
                f"its fields are {fields.describe()}, but a prompt needs a value in one of: messages, conversations, "
                f"{', '.join(dict(_PAIRS))}, text, input_ids. For another name, set columns.prompt."
            )
    fields = Fields(values)
    return fields, read_row(fields, prompt, reply)


def _prompt(shape: Conversation | Text | Tokens, place: str) -> Prompt:
    if isinstance(shape, Text):
        return Prompt(place, text=as_text(shape.text, "text"))
    if isinstance(shape, Tokens):
        return Prompt(place, input_ids=_before_the_reply(shape))
    messages, reference = list(shape.messages), None
    if messages and messages[-1]["role"] == "assistant":
        reference = messages.pop()["content"] or None
    if not any(message["content"].strip() for message in messages):
        raise BadRow("the prompt is empty. Fill it in, or remove the row.")
    # Arguments travel as text, because some templates print them just as the file has them.
    messages = _with_calls(messages, with_text_arguments)
    extras: dict[str, Any] = {"documents": shape.documents, "switches": shape.switches or None}
    return Prompt(place, messages, shape.tools, shape.needs_template, reference=reference, **extras)


def _before_the_reply(row: Tokens) -> list[int]:
    """The tokens before the last span of supervised labels, or all if there is no such span after the start."""
    trained = [label != IGNORE for label in row.labels]
    starts = [index for index in range(1, len(trained)) if trained[index] and not trained[index - 1]]
    if not row.input_ids:
        raise BadRow("input_ids is empty. Fill it in, or remove the row.")
    return row.input_ids[: starts[-1]] if starts else row.input_ids
