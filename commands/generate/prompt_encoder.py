"""From a prompt to the model's tokens, and from its new tokens to text."""

import itertools
import json
from functools import lru_cache
from typing import Any

from pipetune.data.chat.rendering import Renderer, templates_of
from pipetune.data.chat.replies import checked_prompt
from pipetune.data.formats.rows import BadRow
from pipetune.data.schema.extras import unread_switches
from pipetune.data.tokenization.row_encoder import check_vocabulary
from pipetune.data.tokenization.text_encoder import MAX_TEMPLATES
from pipetune.general_util.errors import UserError

from .prompts import Prompt


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocab_size: int, context: int, raw: bool) -> None:
        """`context` is the most tokens that the model takes."""
        self._tokenizer, self._vocab_size, self._context = tokenizer, vocab_size, context
        self._raw = raw
        self._renderer = lru_cache(MAX_TEMPLATES)(self._make_renderer)
        self.chats = not raw and bool(getattr(tokenizer, "chat_template", None))

    def encode(self, prompt: Prompt) -> list[int]:
        try:
            input_ids = prompt.input_ids or self._tokenise(prompt)
            check_vocabulary(input_ids, (), self._vocab_size)
        except BadRow as problem:
            raise UserError(f"{prompt.place}: {problem}") from problem
        if not input_ids:
            raise UserError(f"{prompt.place}: the prompt has no tokens. Remove it.")
        if len(input_ids) >= self._context:
            raise UserError(
                f"{prompt.place}: the prompt has {len(input_ids):,} tokens, and the model takes {self._context:,} "
                "with the answer. Shorten it."
            )
        return input_ids

    def decode(self, prompt: Prompt, input_ids: list[int], new_ids: list[int]) -> str:
        if self.chats and prompt.messages:
            return self._text(new_ids)
        # Alone, the first new token may lose the space that joins it to the prompt.
        before, whole = self._text(input_ids), self._text(input_ids + new_ids)
        return whole[len(before) :] if whole.startswith(before) else self._text(new_ids)

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _tokenise(self, prompt: Prompt) -> list[int]:
        if self._tokenizer is None:
            raise BadRow("text needs a tokenizer, which model_name_or_path lacks. Add one, or give input_ids.")
        if not prompt.messages:
            return self._plain(prompt.text or "")
        if self.chats:
            return self._tokenizer.encode(self._rendered(prompt), add_special_tokens=False, verbose=False)
        if prompt.needs_template:
            remedy = "Remove --raw." if self._raw else "The tokenizer has none: set chat_template."
            raise BadRow(f"a conversation needs a chat template. {remedy}")
        return self._plain("".join(message["content"] for message in prompt.messages))  # Training joins them so too.

    def _rendered(self, prompt: Prompt) -> str:
        renderer = self._renderer(bool(prompt.tools), json.dumps(prompt.switches or {}))
        return checked_prompt(renderer, prompt.conversation())

    def _make_renderer(self, has_tools: bool, switches: str) -> Renderer:
        template = templates_of(self._tokenizer)[has_tools]
        if template is None:
            raise BadRow("the tokenizer has several chat templates, and none is the default. Set chat_template.")
        unread_switches(json.loads(switches), template)
        return Renderer(template, dict(self._tokenizer.special_tokens_map) | json.loads(switches))

    def _plain(self, text: str) -> list[int]:
        """The tokens of plain text: with the tokenizer's start token once, and without the end token that some add."""
        probe = self._tokenizer("a", return_special_tokens_mask=True)
        start = probe["input_ids"][: len(list(itertools.takewhile(bool, probe["special_tokens_mask"])))]
        input_ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return input_ids if input_ids[: len(start)] == start else start + input_ids
