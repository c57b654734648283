"""From a text or a conversation to token ids and labels, of any length."""

import json
import re
from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from .chat import ChatTemplate, Rendered, Span, Unskippable, any_of
from .notes import Tally
from .shapes import IGNORE, Conversation, Message

if TYPE_CHECKING:
    from .encoding import Settings

Example = tuple[list[int], list[int]]
NO_ANSWER = (0, 0)
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")


class Labelled(NamedTuple):
    input_ids: list[int]
    labels: list[int]
    answer: Span = NO_ANSWER  # the tokens of the last trained reply


class TextEncoder:
    def __init__(self, settings: "Settings") -> None:
        if settings.tokenizer is None:
            raise Unskippable(
                "text needs a tokenizer.json, which model_name_or_path lacks. Add one, or give input_ids."
            )
        self._settings = settings
        self._tokenizer = Tokenizer.from_str(settings.tokenizer)
        self._tokenizer.encode_special_tokens = settings.split_special_tokens
        probe = self._tokenizer.encode("a")
        self._start_ids = probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []
        self._tokenizer.post_processor = None  # it would trim spaces off the offsets
        added = self._tokenizer.get_added_tokens_decoder()
        self._control = {index: token.content for index, token in added.items() if token.content.strip()}
        self._special_text = re.compile(any_of(token.content for token in added.values() if token.special))
        self._templates: dict[str, ChatTemplate] = {}

    def text(self, text: str, remarks: set[str]) -> Example:
        if not text:
            return [], []
        if self._special_text.search(text):
            remarks.add("special text")
        input_ids = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        input_ids = self._missing_start(input_ids) + input_ids
        if input_ids[-1:] != [self._eos]:
            input_ids.append(self._eos)
        return input_ids, input_ids

    def conversation(self, conversation: Conversation, remarks: set[str], tally: Tally) -> Example:
        return self.with_answer(conversation, remarks, tally)[:2]

    def with_answer(self, conversation: Conversation, remarks: set[str], tally: Tally) -> Labelled:
        everything = self._settings.train_on == "all"
        if not conversation.trained and not (everything and conversation.messages):
            return Labelled([], [])
        trained = conversation.trained[-1:] if self._settings.train_on == "last_reply" else conversation.trained
        located = sorted([*trained, *conversation.muted]) if everything else trained
        template = self._settings.tool_template if conversation.tools else self._settings.template
        shown = conversation if located == conversation.trained else replace(conversation, trained=located)
        rendered = self._template(template).render(shown) if template else _joined(conversation)
        encoding = self._tokenizer.encode(rendered.text, add_special_tokens=False)
        input_ids = encoding.ids
        start_ids = [] if template else self._missing_start(input_ids)
        input_ids = start_ids + input_ids
        spans = [_tokens_of(encoding, reply, len(start_ids)) for reply in rendered.replies]
        for first, last in spans:
            if template and first < last and input_ids[last - 1] in self._control:
                tally.ends_with(input_ids[last - 1])
        if rendered.unended:
            tally.ends_with(self._eos)
            if spans[-1][0] == spans[-1][1] or input_ids[-1] != self._eos:
                input_ids.append(self._eos)
            spans[-1] = (spans[-1][0], len(input_ids))
        replies = dict(zip(located, spans, strict=True))
        labels = list(input_ids) if everything else [IGNORE] * len(input_ids)
        for index, (first, last) in replies.items():
            labels[first:last] = [IGNORE] * (last - first) if index in conversation.muted else input_ids[first:last]
        remarks.update(self._findings(conversation, trained, rendered, template))
        return Labelled(input_ids, labels, replies[trained[-1]] if trained else NO_ANSWER)

    def _findings(
        self, conversation: Conversation, trained: list[int], rendered: Rendered, template: str | None
    ) -> list[str]:
        messages, tools = conversation.messages, conversation.tools or []
        contents = [message["content"] for message in messages]
        structured = [*tools, *(message for message in messages if len(message) > 2)]
        said = [*contents, json.dumps(structured, ensure_ascii=False)] if structured else contents
        findings = {
            "joined": not template,
            "unended": template and rendered.unended,
            "altered": rendered.altered,
            "dated": template and "strftime_now" in template,
            "special text": any(map(self._special_text.search, said)),
            "messages as text": any(map(MESSAGES_AS_TEXT.match, contents)),
            "null in tools": any(map(_has_stray_null, tools)),
            "empty prompt": any(_is_empty(message) for message in messages if message["role"] == "user"),
            "empty reply": any(_is_empty(messages[index]) for index in trained),
        }
        return [kind for kind, found in findings.items() if found]

    def _template(self, source: str) -> ChatTemplate:
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self._settings.special_tokens, [*self._control.values()])
        return self._templates[source]

    def _missing_start(self, input_ids: list[int]) -> list[int]:
        """The tokenizer's start token, unless the text spells it out."""
        return [] if input_ids[: len(self._start_ids)] == self._start_ids else self._start_ids

    @cached_property
    def _eos(self) -> int:
        token = self._settings.special_tokens.get("eos_token")
        index = None if token is None else self._tokenizer.token_to_id(str(token))
        if index is None:
            raise Unskippable("the tokenizer has no eos_token to end it with. Name one in tokenizer_config.json.")
        return index


def _tokens_of(encoding: Encoding, characters: Span, shift: int) -> Span:
    """The tokens that overlap the characters. A few look-ups cost less than the list of all offsets."""
    start, end = characters
    tokens = range(len(encoding))
    first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
    last = bisect_left(tokens, end, first, key=lambda token: encoding.token_to_chars(token)[0])
    return first + shift, last + shift


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _has_stray_null(schema: Any) -> bool:
    return isinstance(schema, dict) and any(
        value is None or _has_stray_null(value) for name, value in schema.items() if name not in ("default", "const")
    )


def _joined(conversation: Conversation) -> Rendered:
    if conversation.needs_template:
        raise Unskippable("a conversation needs a chat template, and the tokenizer has none. Set chat_template.")
    *context, reply = (message["content"] for message in conversation.messages)
    prompt = "".join(context)
    return Rendered(prompt + reply, [(len(prompt), len(prompt + reply))], unended=True)
