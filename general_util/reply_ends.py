"""Which tokens a chat template ends a reply with, and which it writes inside one.

Both are found by rendering sample replies. A token that closes a part of a reply is no stop token, even where some
reply ends with it: gpt-oss writes <|end|> after its reasoning, and GLM writes </tool_call> between two calls. The
data's loss masks and the saved model's stop tokens both follow this, so that they agree.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import product
from typing import Any

Message = dict[str, Any]

REPLY, _REASONING, _NEXT = "PIPETUNEREPLY", "PIPETUNEREASONING", "PIPETUNENEXT"
_FIRST_CALL, _LAST_CALL = "PIPETUNEFIRSTCALL", "PIPETUNELASTCALL"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "number", "description": "A term"}}, "required": ["x"]}

QUESTION = {"role": "user", "content": "PIPETUNEQUESTION"}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": _PARAMETERS}}


def any_of(tokens: Iterable[str]) -> str:
    """A regular expression for the longest of the tokens that matches."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class ReplyEnds:
    def __init__(
        self, render: Callable[[list[Message]], str], control_tokens: Iterable[str], eos_token: str | None
    ) -> None:
        """`render` gives the text of QUESTION and the messages after it, or "" if the template refuses them."""
        self._render, self._eos_token = render, eos_token
        self.control = re.compile(any_of(control_tokens))
        self.next_control = re.compile(rf"\s*({self.control.pattern})")

    @cached_property
    def _last_reply(self) -> tuple[str, str, str]:
        return self._render([_reply(REPLY)]).partition(REPLY)

    @cached_property
    def _after_earlier_reply(self) -> str:
        return self._render([_reply(REPLY), QUESTION, _reply(_NEXT)]).partition(REPLY)[2]

    @property
    def shows_replies(self) -> bool:
        return bool(self._last_reply[1])

    @cached_property
    def closing(self) -> str:
        """The text after a last reply that the model is to write, up to and with the end token.

        Cohere's and Inkling's templates close every reply with two tokens. Phi-3's second token ends only the whole
        text, and some templates always add the next header: the model writes neither.
        """
        after = self._last_reply[2]
        if not (first := self.control.search(after)):
            return after.rstrip()
        end = first.end()
        while following := self.control.match(after, end):
            if not self._after_earlier_reply.startswith(after[: following.end()]):
                break
            end = following.end()
            if following[0] == self._eos_token or not after[end:].strip():
                return after[:end]
        return after[: first.end()]

    @cached_property
    def end_token(self) -> str | None:
        """The token that ends a last reply. GLM's template has none: there the next role's token ends a turn."""
        return next(reversed(self.control.findall(self.closing)), None)

    @cached_property
    def earlier_end_token(self) -> str | None:
        """The token after a reply that another question follows. Under Olmo 3's template it is not `end_token`."""
        found = self.next_control.match(self._after_earlier_reply)
        return found[1] if found else None

    @cached_property
    def inner_tokens(self) -> frozenset[str]:
        """The tokens that the template writes within a reply, after which the model has to go on."""
        thinking = _reply(REPLY) | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _REASONING)
        inside = [self.closing, _between(self._render([thinking]), _REASONING, REPLY)]
        calls = _between(self._calls_and_result(_FIRST_CALL, _LAST_CALL)[0], _FIRST_CALL, _LAST_CALL)
        # A template that gives each call a turn of its own has its end tokens between them.
        header = self.control.findall(self._last_reply[0].rpartition(QUESTION["content"])[2])
        if not set(header) & set(self.control.findall(calls)):
            inside.append(calls)
        return frozenset(self.control.findall(" ".join(inside))) - {self.end_token, self._eos_token}

    @cached_property
    def after_calls(self) -> str:
        """The token that follows tool calls where their result comes, such as GLM's <|observation|>, or else ""."""
        alone, with_result = (text.partition(_LAST_CALL)[2] for text in self._calls_and_result(_LAST_CALL))
        alone = alone.rstrip()
        found = self.next_control.match(with_result, len(alone)) if alone and with_result.startswith(alone) else None
        return found[0] if found and found[1] not in self.inner_tokens else ""

    def _calls_and_result(self, *arguments: str) -> tuple[str, str]:
        """The text that ends with a call for each argument, and the same with a result."""
        result = {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": _NEXT}
        forms: list[Callable[[Any], Any]] = [dict, json.dumps]
        for content, form in product(("", None), forms):
            functions = [{"name": "add", "arguments": form({"x": argument})} for argument in arguments]
            calls = [{"id": f"call{at:05}", "type": "function", "function": each} for at, each in enumerate(functions)]
            calling = _reply(content) | {"tool_calls": calls}
            if arguments[-1] in (text := self._render([calling])):
                return text, self._render([calling, result])
        return "", ""


def _reply(content: str | None) -> Message:
    return {"role": "assistant", "content": content}


def _between(text: str, first: str, last: str) -> str:
    between, found, _ = text.partition(first)[2].partition(last)
    return between if found else ""
