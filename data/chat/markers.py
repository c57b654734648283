"""Checking that the template's end markers are tokens. A model that learns one as plain text never stops."""

import re
from collections.abc import Collection
from functools import cached_property

from tokenizers import Tokenizer

from pipetune.data.formats.rows import Unskippable
from pipetune.data.schema.shapes import Conversation
from pipetune.general_util.reply_ends import QUESTION, any_of

from .template import ChatTemplate

# These are ways to write a special token, and no way to write prose or XML.
MARKER = re.compile(r"<[|\uff5c][^\s<>]+>|<[^\s<>]+[|\uff5c]>|</s>|<(?:eo[st]|(?:start|end)_?of_?\w+)>", re.IGNORECASE)

_REPLY = {"role": "assistant", "content": "PIPETUNEREPLY"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"x": "PIPETUNEREPLY"}}}


class EndMarkers:
    """The markers that end the last reply, an earlier reply and a tool call, which may be three different ones."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, control_tokens: Collection[str]) -> None:
        self._template, self._tokenizer, self._control = template, tokenizer, control_tokens
        if (end := template.ends.end_token) and tokenizer.encode_special_tokens and len(tokenizer.encode(end)) > 1:
            raise Unskippable(
                f"the chat template ends replies with {end}, but the tokenizer has split_special_tokens, so it would "
                "be learned as plain text and generation would not stop. Set that to false in tokenizer_config.json."
            )
        if ends := self._lacking(template.closing):
            raise self._refusal("replies", ends[-1], f"with eos_token='{ends[-1]}' or in extended_vocab")

    def check(self, conversation: Conversation) -> None:
        """Raises if a trained reply's end marker is no token. A chat without tool calls needs no token for those."""
        for index in conversation.trained:
            if "tool_calls" in conversation.messages[index]:
                if self._of_calls:
                    raise self._refusal("tool calls", self._of_calls[0], "in extended_vocab")
            elif index + 1 < len(conversation.messages) and self._of_earlier_replies:
                raise self._refusal("earlier replies", self._of_earlier_replies[0], "in extended_vocab")

    @cached_property
    def _of_earlier_replies(self) -> list[str]:
        if not self._template.closing.strip():  # what follows a reply is then the next turn's header
            return []
        found = MARKER.match(self._two_turns.partition(_REPLY["content"])[2].lstrip())
        return self._lacking(found[0]) if found else []

    @cached_property
    def _of_calls(self) -> list[str]:
        after = self._call.partition(_REPLY["content"])[2]
        tokens = [found[0] for found in re.finditer(f"{any_of(self._control)}|(?i:{MARKER.pattern})", after)]
        return self._lacking(tokens[-1]) if tokens else []

    @cached_property
    def _two_turns(self) -> str:
        return self._template.renderer.probe([_REPLY, QUESTION, _REPLY])

    @cached_property
    def _call(self) -> str:
        return self._template.renderer.probe([{"role": "assistant", "content": "", "tool_calls": [_CALL]}])

    def _refusal(self, what: str, marker: str, how: str) -> Unskippable:
        renderer = self._template.renderer
        lacking = self._lacking(renderer.prompt(renderer.question) + self._two_turns + self._call)
        others = " ".join(each for each in lacking if each != marker)
        also = f", where its other markers belong too: {others}" if others else ""
        return Unskippable(
            f"the chat template ends {what} with {marker}, which the tokenizer lacks, so it would be learned as plain "
            f"text and generation would not stop. Add it {how}{also}. Or set chat_template to one that is made for "
            "this tokenizer."
        )

    def _lacking(self, text: str) -> list[str]:
        """The markers in the text that the tokenizer has no single token for."""
        markers = (each for each in dict.fromkeys(MARKER.findall(text)) if each not in self._control)
        return [each for each in markers if len(self._tokenizer.encode(each, add_special_tokens=False)) > 1]
