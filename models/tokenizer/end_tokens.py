"""The tokens at which a model stops, in each place where a program looks for them."""

import contextlib
from collections.abc import Iterable
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from pipetune.general_util.errors import UserError
from pipetune.general_util.text import some_of
from pipetune.models.arch.hf_config import portable
from pipetune.models.arch.param_names import GENERATION_CONFIG
from pipetune.models.io.files import ModelFiles

from .end_marks import mark_reply_end
from .files import Files, for_both_versions
from .vocabulary import Vocabulary

PROBE = "PIPETUNEREPLY"


class EndTokens:
    def __init__(self, vocabulary: Vocabulary, config: PreTrainedConfig, files: ModelFiles, is_adapter: bool) -> None:
        """`files` may have a generation config. With `is_adapter`, they are an adapter's and `config` is its base's."""
        self._vocabulary, self._config = vocabulary, config
        if GENERATION_CONFIG in files.names:
            self.generation = portable(files.json(GENERATION_CONFIG))
        else:
            self.generation = portable(GenerationConfig.from_model_config(config).to_diff_dict())
        if not all(isinstance(token, int) for token in self.configured()):
            raise UserError(f"{files.describe(GENERATION_CONFIG)}: eos_token_id must be a token id or a list of them.")
        self._trained: list[int] = []  # those that end replies, the one after an ordinary reply first
        self._files: Files | None = None
        known = vocabulary.reply_end if vocabulary.chosen_end is None else vocabulary.chosen_end
        if known is None and is_adapter and self._own in self.configured():
            known = self._own
        self.add([] if known is None else [known])

    @property
    def _own(self) -> int | None:
        tokenizer = self._vocabulary.tokenizer
        return None if tokenizer is None else tokenizer.eos_token_id

    def configured(self) -> list[int]:
        """The generation config's end tokens, or else the model config's."""
        present = self.generation.get("eos_token_id")
        return _as_list(self._config.eos_token_id if present is None else present)

    def stops(self) -> list[int]:
        return list(dict.fromkeys([*self.configured(), *_as_list(self._own)]))

    def add(self, ids: Iterable[int]) -> None:
        """The model is trained to end its replies with these tokens."""
        trained = list(dict.fromkeys(map(int, ids)))
        if trained:
            self._check_chosen(trained)
            first = self._own if self._own in trained else self._after_a_reply(trained)
            self._trained, self._files = sorted(trained, key=lambda token: token != first), None
        if stops := list(dict.fromkeys([*self.configured(), *trained])):
            self.generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops

    def in_config(self, settings: dict[str, Any]) -> dict[str, Any]:
        """config.json's settings with the trained end token. A single id stays one, as llama.cpp reads no list."""
        if not self._trained:
            return settings
        stated = settings.get("eos_token_id")
        if not isinstance(stated, list):
            return settings | {"eos_token_id": self._trained[0]}
        return settings | {"eos_token_id": [token for token in self._trained if token not in stated] + stated}

    def tokenizer_files(self) -> Files:
        if self._files is None:
            files, tokenizer = self._vocabulary.files, self._vocabulary.tokenizer
            # A tokenizer that splits special tokens would no longer find this one in a text.
            is_markable = tokenizer is not None and not tokenizer.split_special_tokens
            if tokenizer is not None and is_markable and self._trained and self._trained[0] != self._own:
                first, *others = tokenizer.convert_ids_to_tokens(self._trained)
                files = mark_reply_end(files, tokenizer, first, others)
            self._files = for_both_versions(files)
        return self._files

    def _check_chosen(self, trained: list[int]) -> None:
        tokenizer, chosen = self._vocabulary.tokenizer, self._vocabulary.chosen_end
        if tokenizer is not None and chosen is not None and chosen not in trained:
            ends = some_of(map(repr, tokenizer.convert_ids_to_tokens(trained)))
            raise UserError(
                f"eos_token is {tokenizer.eos_token!r}, but the chat template ends replies with {ends}, so the model "
                "would never learn it. Set chat_template to one that ends replies with eos_token, or remove eos_token."
            )

    def _after_a_reply(self, trained: list[int]) -> int:
        """Of several end tokens, the one that the template puts after a plain reply. Others end tool calls."""
        tokenizer = self._vocabulary.tokenizer
        if tokenizer is not None and len(trained) > 1:
            chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PROBE}]
            with contextlib.suppress(ValueError):  # the only template may be one for tools; all of them are stops
                after = tokenizer.apply_chat_template(chat, tokenize=False).partition(PROBE)[2]
                ids = tokenizer.encode(after, add_special_tokens=False)
                return next((token for token in ids if token in trained), trained[0])
        return trained[0]


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
