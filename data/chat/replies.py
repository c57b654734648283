"""From a conversation to texts in which each reply is whole, after the prompt that the model is asked with.

One rendering of the whole conversation is the cheapest to train on, and is taken wherever it loses nothing. But
templates are written for inference: they drop earlier reasoning, or move the system message and the tools to the last
question. Each reply then becomes a text of its own. What no rendering shows is an error.

Some templates also ask with think tags that they do not write before a finished reply. Rows with tools or switches are
then split too. A plain chat keeps the tokens of `apply_chat_template`, with a note.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from pipetune.data.formats.rows import BadRow
from pipetune.data.schema.messages import Message
from pipetune.data.schema.reasoning import (
    CLOSE,
    OPEN,
    has_own_notation,
    has_reasoning,
    in_fields,
    in_text,
    inline_reasoning,
    reasoning_of,
)
from pipetune.data.schema.shapes import Conversation

from .coverage import AS_ASKED, REASONING, SWITCHED_OFF, Twin, Unshown, words_lost
from .rendering import QUESTION, Renderer
from .template import ChatTemplate, Rendered, shared_length

MAX_VERDICTS = 256
_PLACEHOLDER = "PIPETUNEWHOLEREPLY"

Way = Callable[[Conversation], Rendered]


class Passage(NamedTuple):
    conversation: Conversation
    rendered: Rendered
    remarks: tuple[str, ...] = ()


def checked_prompt(renderer: Renderer, conversation: Conversation) -> str:
    """The text that asks for the next reply. What the template leaves out of it is an error, as in training."""
    text = renderer.prompt(conversation)
    try:
        lost = Twin(conversation).lost_in_prompt(renderer)
    except BadRow:  # the template reads the messages, and takes no marks in their place
        return text
    if lost:
        raise Unshown(lost)
    return text


class Replies:
    def __init__(
        self, source: str, special_tokens: dict[str, Any], switches: dict[str, Any], control_tokens: Sequence[str]
    ) -> None:
        """`switches` are a row's own variables for the template, such as enable_thinking."""
        self.template = ChatTemplate(source, special_tokens | switches, control_tokens)
        self._renderer = self.template.renderer
        self._unswitched = Renderer(source, special_tokens) if switches else None
        self._variables = special_tokens | switches
        self._switches = {name: on for name, on in switches.items() if re.search(rf"\b{re.escape(name)}\b", source)}
        self._verdicts: dict[str, set[str]] = {}

    def passages(self, conversation: Conversation) -> list[Passage]:
        replies = [index for index in conversation.trained if index not in conversation.muted]
        if self._switches:
            self._check_switches([conversation.messages[index] for index in replies])
        passages = self._without_loss(conversation, replies)
        if not any(misplaced := [*map(self._misplaced, passages)]):
            return passages
        if self._switches or conversation.tools or any("tool_calls" in each for each in conversation.messages):
            with suppress(BadRow):  # the passages at hand lose nothing, and get the note
                singles = self._singles(conversation, replies, exact=True)
                if sum(fewer := [*map(self._misplaced, singles)]) < sum(misplaced):
                    passages, misplaced = singles, fewer
        return [
            each._replace(remarks=(*each.remarks, "other prompt")) if count else each
            for each, count in zip(passages, misplaced, strict=True)
        ]

    def _check_switches(self, replies: list[Message]) -> None:
        off = [name for name in SWITCHED_OFF if name in self._switches and not self._switches[name]]
        if not off and CLOSE not in self._switched_cue:
            return
        if any(reasoning_of(reply) or inline_reasoning(reply["content"]) for reply in replies):
            raise BadRow(
                f"a reply has reasoning, but its {' and '.join(off or self._switches)} asks the model for none. "
                "Change the switch, or remove the reasoning."
            )

    def _misplaced(self, passage: Passage) -> int:
        """The number of trained replies that do not follow the generation prompt."""
        conversation, text, count = passage.conversation, passage.rendered.text, 0
        for index, (start, _) in zip(conversation.trained, passage.rendered.replies, strict=True):
            if not index or index in conversation.muted or _stands_at(text, start, self._cue):
                continue
            # After a tool's result, a template may ask in another way.
            if conversation.messages[index - 1]["role"] != "user":
                before = replace(conversation, messages=conversation.messages[:index])
                with suppress(BadRow):  # the model cannot be asked there, so the reply counts
                    if _stands_at(text, start, _generation_prompt(self._renderer, before)):
                        continue
            count += 1
        return count

    def _without_loss(self, conversation: Conversation, replies: list[int]) -> list[Passage]:
        try:
            whole = self.template.render(conversation)
        except BadRow:
            if not replies:
                raise
            self._renderer.render(conversation)  # a row that the template itself refuses stays refused
        else:
            if whole.framed and not self._switched_cue:
                return [Passage(conversation, whole)]
            if not (lost := self._lost(self.template.render, conversation, whole)):
                return [Passage(conversation, whole)]
            if not replies:
                raise Unshown(lost)
        return self._singles(conversation, replies)

    def _singles(self, conversation: Conversation, replies: list[int], exact: bool = False) -> list[Passage]:
        passages, lost = [], set[str]()
        for index in replies:
            try:
                passages.append(self._alone(conversation, index, exact))
            except Unshown as problem:
                lost.update(problem.kinds)
        if REASONING in lost and self._opening_switch:
            lost = lost - {REASONING} | {SWITCHED_OFF[self._opening_switch]}
        if lost:
            raise Unshown(lost)
        remark = ("own example",) if len(passages) > 1 else ()
        return [each._replace(remarks=each.remarks + remark) for each in passages]

    def _alone(self, conversation: Conversation, index: int, exact: bool) -> Passage:
        """The reply at the end of its own text, in the first way that loses nothing.

        With `exact`, a reply without reasoning is moved behind the generation prompt wherever it can be.
        """
        reply, cut = conversation.messages[index], replace(conversation, trained=[index])
        attempts: list[tuple[Way, Message]] = [(self._as_rendered, reply), (self._after_prompt, reply)]
        if has_reasoning(reply):
            attempts += [(way, in_fields(reply)) for way, _ in attempts]
            attempts.append((self._with_think_tags, reply))
        losses, failure, misplaced = [], None, None
        for way, message in attempts:
            cut = replace(cut, messages=[*conversation.messages[:index], message])
            try:
                rendered = way(cut)
                lost = self._lost(way, cut, rendered)
            except Unshown as problem:
                lost = set(problem.kinds)
            except BadRow as problem:
                failure = failure or problem
                continue
            if not lost:
                tagged = way == self._with_think_tags and reasoning_of(reply)
                passage = Passage(cut, rendered, ("think tags",) if tagged else ())
                if not exact or has_reasoning(reply) or not self._misplaced(passage):
                    return passage
                misplaced = misplaced or passage
            losses.append(lost - {AS_ASKED})
        if misplaced:
            return misplaced
        if any(losses):
            fewest = min((each for each in losses if each), key=len)
            raise Unshown(fewest)
        raise failure or Unshown([AS_ASKED])

    def _lost(self, way: Way, conversation: Conversation, rendered: Rendered) -> set[str]:
        twin = Twin(conversation)
        key = f"{way.__name__} {twin.conversation}"
        if key not in self._verdicts:
            if len(self._verdicts) >= MAX_VERDICTS:
                self._verdicts.clear()
            try:
                self._verdicts[key] = twin.lost_in(way, self._renderer)
            except BadRow:  # the template reads the messages and takes no marks, so the row's own words must tell
                self._verdicts[key] = set()
        lost = self._verdicts[key] | words_lost(conversation, rendered)
        for index, (start, _) in zip(conversation.trained, rendered.replies, strict=True):
            if not rendered.text.endswith(self._switched_cue, 0, start):
                lost |= set() if has_reasoning(conversation.messages[index]) else {AS_ASKED}
        return lost

    def _as_rendered(self, conversation: Conversation) -> Rendered:
        """The reply is what the template's own text has beyond the prompt."""
        if conversation.trained[0]:
            text, prompt = self._renderer.render(conversation), self._prompt(conversation)
            if text.startswith(prompt):
                return self.template.last_reply(text, len(prompt))
        return self.template.render(conversation)

    def _after_prompt(self, conversation: Conversation) -> Rendered:
        """The reply is moved behind the prompt, because the template writes the turns before it in another way."""
        rendered, prompt = self.template.render(conversation), self._prompt(conversation)
        reply = rendered.text[rendered.replies[0][0] :]
        if has_reasoning(conversation.messages[-1]) and CLOSE in self._cue:
            raise Unshown([REASONING])
        if prompt.rstrip().endswith(OPEN):
            if CLOSE not in reply:
                raise Unshown([AS_ASKED])
            reply = _without_opening(reply)
        return self.template.last_reply(prompt + reply, len(prompt))

    def _with_think_tags(self, conversation: Conversation) -> Rendered:
        """The reply's text is set in by hand, because the template would cut its reasoning or has no field for it."""
        *context, given = conversation.messages
        if CLOSE in self._cue or (reasoning_of(given) and has_own_notation(self._renderer.source)):
            raise Unshown([REASONING])
        message = in_text(given)
        standing_in = replace(conversation, messages=[*context, message | {"content": _PLACEHOLDER}])
        rendered, prompt = self._as_rendered(standing_in), self._prompt(conversation)
        before, found, after = rendered.text[rendered.replies[0][0] :].partition(_PLACEHOLDER)
        if not found:
            raise Unshown([REASONING])
        reply = ("" if CLOSE in before else before) + message["content"] + after
        if prompt.rstrip().endswith(OPEN):
            reply = _without_opening(reply)
        return self.template.last_reply(prompt + reply, len(prompt))

    def _prompt(self, conversation: Conversation) -> str:
        return self._renderer.prompt(conversation, -1) + self.template.header

    @cached_property
    def _cue(self) -> str:
        return _generation_prompt(self._renderer)

    @cached_property
    def _opening_switch(self) -> str | None:
        """The switch with which a prompt that closes the reasoning leaves it open."""
        for name in SWITCHED_OFF if CLOSE in self._cue else ():
            with suppress(BadRow):
                if CLOSE not in _generation_prompt(Renderer(self._renderer.source, self._variables | {name: True})):
                    return name
        return None

    @cached_property
    def _switched_cue(self) -> str:
        """The generation prompt, if a switch has changed it, as Qwen3's does by closing the reasoning at once."""
        if self._unswitched is None or self._cue.rstrip().endswith(OPEN):
            return ""
        try:
            return self._cue if self._cue != _generation_prompt(self._unswitched) else ""
        except BadRow:  # the template needs its switches, so it has no other prompt
            return ""


def _generation_prompt(renderer: Renderer, conversation: Conversation | None = None) -> str:
    conversation = conversation or renderer.question
    asked, plain = renderer.prompt(conversation), renderer.render(conversation)
    return asked[shared_length(asked, plain) :].rpartition(QUESTION["content"])[2]


def _stands_at(text: str, start: int, cue: str) -> bool:
    """Whether the cue ends at `start` or runs across it, as where a reply's own think tag is trained."""
    return cue in text[max(0, start - len(cue)) : start + len(cue)]


def _without_opening(reply: str) -> str:
    return re.sub(rf"\A\s*{OPEN}\n?", "", reply)
