"""From rows to token ids and labels that fit in `max_seq_length`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ..general_util.config import Config
from ..general_util.errors import UserError
from .chat import Span, Unskippable
from .notes import MAX_REMARKS as MAX_REMARKS
from .notes import UNUSED_FIELD as UNUSED_FIELD
from .notes import Tally as Tally
from .shapes import IGNORE, Conversation, Fields, Instances, Text, Tokens, normalise
from .sources import BadRow, Source, parse_row
from .tokenising import NO_ANSWER, Labelled
from .tokenising import Example as Example
from .tokenising import TextEncoder as TextEncoder

TOKEN = np.dtype("<i4")
DIGEST_BYTES = 8


@dataclass(frozen=True)
class Settings:
    """All that decides a row's tokens. Workers get these instead of the tokenizer, and the cache is keyed by them."""

    tokenizer: str | None  # the content of a tokenizer.json
    split_special_tokens: bool
    special_tokens: dict[str, Any]
    template: str | None
    tool_template: str | None
    prompt_column: str | None
    completion_column: str | None
    max_length: int
    vocab_size: int
    train_on: str = "replies"
    too_long: str = "truncate"
    bad_rows: str = "error"

    @classmethod
    def of(cls, config: Config, tokenizer: Any, vocab_size: int) -> "Settings":
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is not None:
            backend = Tokenizer.from_str(backend.to_str())
            backend.no_truncation()
            backend.no_padding()
        templates = getattr(tokenizer, "chat_template", None)
        named = templates if isinstance(templates, dict) else {"default": templates}
        return cls(
            tokenizer=None if backend is None else backend.to_str(),
            split_special_tokens=bool(getattr(tokenizer, "split_special_tokens", False)),
            special_tokens=dict(getattr(tokenizer, "special_tokens_map", {})),
            template=named.get("default"),
            tool_template=named.get("tool_use", named.get("default")),
            prompt_column=config.columns.prompt,
            completion_column=config.columns.completion,
            max_length=config.max_seq_length,
            vocab_size=vocab_size,
            train_on=config.train_on,
            too_long=config.too_long,
            bad_rows=config.bad_rows,
        )

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True, default=str).encode()).hexdigest()


@dataclass
class Encoded:
    """A batch of examples, as the cache stores them."""

    tokens: bytearray = field(default_factory=bytearray)  # of each example, the ids and then the labels
    lengths: list[int] = field(default_factory=list)
    digests: bytearray = field(default_factory=bytearray)
    tally: Tally = field(default_factory=Tally)
    # Of each example, (start, end): `input_ids[:start]` is the prompt and `input_ids[start:end]` the reference answer.
    answers: list[Span] = field(default_factory=list)
    # Of each example, a digest of its ids before any cut, which all pieces of a text share.
    origins: bytearray = field(default_factory=bytearray)

    def append(
        self, input_ids: list[int], labels: list[int], supervised: int, answer: Span = NO_ANSWER, origin: bytes = b""
    ) -> None:
        content = np.array(input_ids + labels, dtype=TOKEN).tobytes()
        self.tokens += content
        self.lengths.append(len(input_ids))
        self.answers.append(answer)
        self.digests += _digest(content)
        self.origins += origin or _digest(content[: len(content) // 2])
        self.tally.supervised += supervised


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def check_vocabulary(input_ids: Sequence[int], labels: Sequence[int], vocab_size: int) -> None:
    for name, values in (("input_ids", set(input_ids)), ("labels", set(labels) - {IGNORE})):
        if values and not 0 <= min(values) <= max(values) < vocab_size:
            raise BadRow(
                f"{name} holds {min(values) if min(values) < 0 else max(values)}, outside the model's vocabulary of "
                f"{vocab_size} tokens. Use this model's tokenizer, or add the tokens with extended_vocab."
            )


class Encoder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def encode(self, source: Source, lines: Sequence[tuple[int, Any]]) -> Encoded:
        """`lines` are a source's numbered rows, as `parse_row` takes them."""
        encoded = Encoded()
        for number, line in lines:
            try:
                self._add_row(parse_row(line), number, encoded)
            except BadRow as problem:
                if isinstance(problem, Unskippable):
                    raise UserError(f"{source.place(number)}: {problem}") from problem
                if self._settings.bad_rows != "skip":
                    raise UserError(f"{source.place(number)}: {problem} To skip such rows: bad_rows=skip.") from problem
                encoded.tally.skip(number, str(problem))
        return encoded

    def _add_row(self, values: dict[str, Any], number: int, encoded: Encoded) -> None:
        fields, tally = Fields(values), encoded.tally
        row = normalise(fields, self._settings.prompt_column, self._settings.completion_column)
        parts: Sequence[Conversation | Text | Tokens] = row.conversations if isinstance(row, Instances) else [row]
        # All parts first: a row that turns out bad must leave nothing behind.
        results = [self._examples(part, tally) for part in parts] or [([], {"no target"}, b"")]
        tally.count(row.shape)
        for name, value in fields.unused.items():
            if value != "":
                tally.remark(UNUSED_FIELD + repr(name), number)
        for examples, remarks, origin in results:
            for input_ids, labels, answer in examples:
                # Nothing predicts an example's first token.
                if supervised := len(labels[1:]) - labels[1:].count(IGNORE):
                    has_prompt = 0 < answer[0] < answer[1]
                    encoded.append(input_ids, labels, supervised, answer if has_prompt else NO_ANSWER, origin)
                elif "cut" in remarks:
                    remarks = remarks - {"cut"} | {"cut away"}
                else:
                    remarks.add("no target")
            for kind in sorted(remarks):
                tally.remark(kind, number)

    def _examples(self, row: Conversation | Text | Tokens, tally: Tally) -> tuple[list[Labelled], set[str], bytes]:
        """What fits of the row, the remarks on it and, if it was too long, the digest of all its ids."""
        remarks: set[str] = set()
        if isinstance(row, Tokens):
            whole = _as_given(row, remarks)
        elif isinstance(row, Text):
            whole = Labelled(*self._text_encoder.text(row.text, remarks))
        else:
            whole = self._text_encoder.with_answer(row, remarks, tally)
        # Labels that were made here are among the ids.
        check_vocabulary(whole.input_ids, whole.labels if isinstance(row, Tokens) else (), self._settings.vocab_size)
        limit = self._settings.max_length
        if len(whole.input_ids) <= limit:
            return [whole], remarks, b""
        origin = _digest(np.array(whole.input_ids, dtype=TOKEN).tobytes())
        if isinstance(row, Text):
            return _split(whole, limit), remarks | {"split"}, origin
        if self._settings.too_long == "error":
            raise Unskippable(
                f"{len(whole.input_ids):,} tokens, more than max_seq_length={limit}. "
                "Raise that, or set too_long to truncate or drop."
            )
        if self._settings.too_long == "drop":
            return [], {"too long"}, origin
        answer = whole.answer if whole.answer[1] <= limit else NO_ANSWER
        return [Labelled(whole.input_ids[:limit], whole.labels[:limit], answer)], remarks | {"cut"}, origin

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        return TextEncoder(self._settings)


def _as_given(row: Tokens, remarks: set[str]) -> Labelled:
    """The answer of token ids is their last stretch of labels."""
    input_ids, labels = row.input_ids, row.labels
    if row.had_padding:
        remarks.add("padded")
    if labels is input_ids:
        return Labelled(input_ids, labels)
    if any(label not in (IGNORE, token) for token, label in zip(input_ids, labels, strict=True)):
        remarks.add("other labels")
        return Labelled(input_ids, labels)
    end = next((index for index in range(len(labels), 0, -1) if labels[index - 1] != IGNORE), 0)
    start = next((index for index in range(end, 0, -1) if labels[index - 1] == IGNORE), 0)
    return Labelled(input_ids, labels, (start, end))


def _split(whole: Labelled, limit: int) -> list[Labelled]:
    bounds = [*range(0, len(whole.input_ids), limit), len(whole.input_ids)]
    if bounds[-1] - bounds[-2] == 1:  # alone in a piece, the end token would not be learned
        bounds[-2] -= 1
    return [Labelled(whole.input_ids[start:end], whole.labels[start:end]) for start, end in pairwise(bounds)]
