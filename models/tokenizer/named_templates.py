"""The chat templates that `chat_template` can name, for base models that have none."""

import os
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class NamedTemplate:
    turns: str  # Jinja
    tokens: tuple[str, ...]  # its special tokens; the last one ends a turn
    always_starts: bool  # with the tokenizer's bos_token, even if plain texts do not

    @property
    def end(self) -> str:
        return self.tokens[-1]

    def text_for(self, tokenizer: PreTrainedTokenizerBase) -> str:
        """A model whose every text began with a start token does badly without it."""
        start = tokenizer.bos_token_id
        starts = start is not None and (self.always_starts or tokenizer.encode("a")[:1] == [start])
        return "{{- bos_token -}}\n" * starts + self.turns


_CHATML = r"""{%- for message in messages -%}
    {{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
{%- endif -%}
"""
_LLAMA3 = r"""{%- for message in messages -%}
    {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n\n' -}}
    {{- (message['content'] | trim) + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' -}}
{%- endif -%}
"""
NAMED_TEMPLATES = {
    "chatml": NamedTemplate(_CHATML, ("<|im_start|>", "<|im_end|>"), always_starts=False),
    "llama3": NamedTemplate(_LLAMA3, ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"), always_starts=True),
}


def named_template(chat_template: str | None) -> NamedTemplate | None:
    """The template that the setting names. A file of that name comes first, but a folder does not."""
    return NAMED_TEMPLATES.get(chat_template) if chat_template and not os.path.isfile(chat_template) else None
