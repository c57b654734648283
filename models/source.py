"""A model as training and conversion see it: a config, a tokenizer, and parameters read one at a time."""

import hashlib
import json
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from ..general_util.config import Lora
from ..general_util.errors import UserError
from . import naming
from .adapter import DOWN, UP, Adapter, generator_for
from .adapter_files import (
    ADAPTER_CONFIG,
    ADAPTER_INDEX,
    BASE_RECORD,
    adapter_config,
    read_adapter,
    rows_of_tables,
    with_settings,
)
from .architecture import describe_architecture, parse_config, portable
from .families import family_of
from .files import ModelFiles, some_of
from .naming import CONFIG, EMBEDDING, GENERATION_CONFIG, HEAD, INDEX, Shape
from .tokenizer import VOCABULARIES, open_vocabulary
from .weights import FLOAT_TYPES, Weights

ROWS_AT_ONCE = 256
TYPICAL_WEIGHT = naming.block_prefix(1) + "self_attn.o_proj.weight"  # norms and embeddings are at times kept wider


class ModelSource:
    def __init__(
        self,
        files: ModelFiles,
        weights: Weights | None,
        *,
        extended_vocab: list[str] | str | None = None,
        chat_template: str | None = None,
        seed: int = 0,
        lora: Lora | None = None,
        adapter_files: ModelFiles | None = None,
    ) -> None:
        """Without `weights`, parameters are drawn at random from `seed`. With an adapter, `files` are its base."""
        self.name = (adapter_files or files).where
        self.adapter: Adapter | None = None
        self.files = files
        self.weights = weights
        self._seed = seed
        self._settings = portable(files.json(CONFIG))
        self.config = parse_config(self._settings, files.describe(CONFIG))
        self.tied = bool(self.config.tie_word_embeddings)
        self.layer_count: int = self.config.num_hidden_layers + 2
        self._stored_rows: int = self.config.vocab_size
        if weights is not None:
            self._check_names(weights)
        self.dtype = self._find_dtype()

        has_tokenizer = adapter_files and adapter_files.names & VOCABULARIES
        self._vocabulary = open_vocabulary(
            adapter_files if adapter_files and has_tokenizer else files, self.config, extended_vocab, chat_template
        )
        self.tokenizer = self._vocabulary.tokenizer
        # An adapter has to fit its base as peft loads it, so there a surplus of the tokenizer's adds no rows.
        is_fixed = (adapter_files or (lora and lora.rank)) and not extended_vocab
        self._tokens = min(self._vocabulary.size, self.config.vocab_size) if is_fixed else self._vocabulary.size
        self.config.vocab_size = max(self.config.vocab_size, self._tokens)
        if adapter_files and (rows := rows_of_tables(adapter_files, self.tied)):
            self.config.vocab_size = rows if is_fixed else max(rows, self._tokens)
        if not -self.config.vocab_size <= (self.config.pad_token_id or 0) < self.config.vocab_size:
            raise UserError(
                f"{files.describe(CONFIG)} has pad_token_id={self.config.pad_token_id}, but the vocabulary has only "
                f"{self.config.vocab_size} tokens. Set it to null there: pipetune does not pad."
            )
        self._find_adapter(lora, adapter_files)
        if adapter_files and GENERATION_CONFIG in adapter_files.names:
            files = adapter_files
        if GENERATION_CONFIG in files.names:
            self._generation = portable(files.json(GENERATION_CONFIG))
        else:
            self._generation = portable(GenerationConfig.from_model_config(self.config).to_diff_dict())
        if not all(isinstance(token, int) for token in self._stop_tokens()):
            raise UserError(f"{files.describe(GENERATION_CONFIG)}: eos_token_id must be a token id or a list of them.")

    @cached_property
    def _stored_shapes(self) -> dict[str, Shape]:
        """Before any growth of the vocabulary. It imports the family's layers, which `pipetune data` does without."""
        shapes = self.all_shapes()
        return shapes | {name: (self._stored_rows, shapes[name][1]) for name in (EMBEDDING, HEAD) if name in shapes}

    def shapes(self, layer: int) -> dict[str, Shape]:
        """The parameters stored in this layer's file."""
        return naming.layer_shapes(self.config, layer)

    def all_shapes(self) -> dict[str, Shape]:
        return {name: shape for layer in range(self.layer_count) for name, shape in self.shapes(layer).items()}

    def trained_shapes(self, layer: int) -> dict[str, Shape]:
        """The parameters of this layer that a checkpoint holds: all, or an adapter's."""
        return self.adapter.shapes(self.shapes(layer)) if self.adapter else self.shapes(layer)

    def checkpoint_file(self, layer: int) -> str:
        return naming.layer_file(layer, self.layer_count, "adapter" if self.adapter else "model")

    @property
    def checkpoint_index(self) -> str:
        return ADAPTER_INDEX if self.adapter else INDEX

    def checkpoint_places(self) -> dict[str, str]:
        """Each parameter's file."""
        return {name: self.checkpoint_file(n) for n in range(self.layer_count) for name in self.trained_shapes(n)}

    def layer_file(self, layer: int) -> str:
        return naming.layer_file(layer, self.layer_count)

    def read(self, name: str) -> torch.Tensor:
        """A parameter in CPU memory of its own and in its stored dtype, the same on every rank."""
        if self.tied and name == HEAD:
            name = EMBEDDING
        if self.adapter and name in self.adapter.names:
            if self.adapter.stored:
                return self.adapter.stored.read(name)
            if name not in self.adapter.full:
                base = name.removesuffix(DOWN).removesuffix(UP) + ".weight"
                return self.adapter.draw(name, self.adapter.shapes({base: self._stored_shapes[base]})[name], self._seed)
        return self._read_base(name)

    def read_merged(self, name: str) -> torch.Tensor:
        """With the adapter's update in it, and then in fp32."""
        tensor, module = self.read(name), name.removesuffix(".weight")
        if self.adapter and module in self.adapter.targets:
            down, up = (self.read(module + end).float() for end in (DOWN, UP))
            return tensor.float().addmm_(up, down, alpha=self.adapter.scale)
        return tensor

    def base_checksum(self) -> str:
        """Of the last block, without an adapter. In bf16, so that shards that were cast to it count as the same."""
        checksum = hashlib.sha256()
        for name in sorted(self.shapes(self.layer_count - 2)):
            checksum.update(self._read_base(name).to(torch.bfloat16).contiguous().view(torch.uint8).numpy().data)
        return checksum.hexdigest()

    def check_base(self, checksum: str | None = None) -> None:
        """That a stored adapter of ours has the base that it was trained on, whose `base_checksum` may be given."""
        files = self.adapter.stored.files if self.adapter and self.adapter.stored else None
        if (
            files
            and BASE_RECORD in files.names
            and files.json(BASE_RECORD).get("checksum") != (checksum or self.base_checksum())
        ):
            raise UserError(
                f"{self.name} was trained on other weights than those of {self.files.where}. Give its base as "
                f"lora.base, or --base for export. To use it on this one, copy it without {BASE_RECORD} and "
                "the manifest."
            )

    def adapter_checksum(self) -> str | None:
        """Of a stored adapter's tensors."""
        if not (self.adapter and self.adapter.stored):
            return None
        checksum = hashlib.sha256()
        for name in sorted(self.adapter.names):
            checksum.update(_checksum(self.read(name)))
        return checksum.hexdigest()

    def _read_base(self, name: str) -> torch.Tensor:
        if self.weights is None:
            return self._draw(name)
        if name == EMBEDDING and self.tied and HEAD in self.weights.places:
            self._check_head_is_tied(self.weights)
        tensor = self.weights.read(name)
        self._check_stored(self.weights, name)
        return self._grow(tensor) if name in (EMBEDDING, HEAD) else tensor

    def stop_tokens(self) -> list[int]:
        """What ends an answer: the generation config's end tokens, and the tokenizer's."""
        own = self.tokenizer.eos_token_id if self.tokenizer is not None else None
        return list(dict.fromkeys([*self._stop_tokens(), *([] if own is None else [own])]))

    def add_stop_tokens(self, ids: Iterable[int]) -> None:
        """Make `generate` stop at these tokens too."""
        stops = list(dict.fromkeys([*self._stop_tokens(), *map(int, ids)]))
        if stops:
            self._generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops

    def side_files(self, dtype: torch.dtype, total_size: int | None = None) -> dict[str, bytes]:
        """What `from_pretrained` needs beside layer files of this dtype. Give `total_size` if dtypes are mixed."""
        # The source's own spelling is kept: transformers 4 ignores the RoPE settings as version 5 writes them.
        settings = self._settings | {"vocab_size": self.config.vocab_size}
        settings["architectures"] = [f"{family_of(self.config).name}ForCausalLM"]
        for key in {"dtype"} | ({"torch_dtype"} & settings.keys()):
            settings[key] = str(dtype).removeprefix("torch.")
        layers = range(self.layer_count)
        count = sum(math.prod(shape) for layer in layers for shape in self.shapes(layer).values())
        index = {
            "metadata": {"total_parameters": count, "total_size": total_size or count * dtype.itemsize},
            "weight_map": {name: self.layer_file(layer) for layer in layers for name in self.shapes(layer)},
        }
        described = {CONFIG: settings, GENERATION_CONFIG: self._generation, INDEX: index}
        return self._with_tokenizer(described)

    def adapter_side_files(self, base_checksum: str, by_layer: bool) -> dict[str, bytes]:
        """What lies beside an adapter's tensors: in a checkpoint's files `by_layer`, or else in peft's one."""
        assert self.adapter
        described = {
            ADAPTER_CONFIG: adapter_config(self.adapter, self.files, self.all_shapes(), self.tied),
            BASE_RECORD: {"checksum": base_checksum},
            GENERATION_CONFIG: self._generation,
        }
        return self._with_tokenizer(
            described | ({ADAPTER_INDEX: {"weight_map": self.checkpoint_places()}} if by_layer else {})
        )

    def _with_tokenizer(self, described: dict[str, Any]) -> dict[str, bytes]:
        return {
            name: (json.dumps(content, indent=2, sort_keys=True) + "\n").encode() for name, content in described.items()
        } | self._vocabulary.files

    def architecture(self) -> dict[str, Any]:
        """What decides the shapes and the arithmetic, as JSON values."""
        return describe_architecture(self.config) | ({"lora": self.adapter.describe()} if self.adapter else {})

    def _find_adapter(self, lora: Lora | None, files: ModelFiles | None) -> None:
        if files:
            self.adapter = read_adapter(files, self.all_shapes(), self.tied)
            if lora:
                self.adapter = with_settings(self.adapter, lora, self.all_shapes(), self.tied, files.where)
        elif lora and lora.rank:
            self.adapter = Adapter.of(lora, self.all_shapes(), self.tied)

    def _stop_tokens(self) -> list[int]:
        present = self._generation.get("eos_token_id")
        if present is None:
            present = self.config.eos_token_id
        return [] if present is None else present if isinstance(present, list) else [present]

    def _check_names(self, weights: Weights) -> None:
        places = weights.places
        if self.tied and HEAD in places and EMBEDDING not in places:
            places[EMBEDDING] = places.pop(HEAD)
        if missing := [name for name in self._stored_shapes if name not in places]:
            raise UserError(f"{self.name} lacks weights that its {CONFIG} calls for: {some_of(missing)}.")
        if extra := sorted(places.keys() - self._stored_shapes.keys() - {HEAD}):
            raise UserError(
                f"{self.name} has weights for which its {CONFIG} has no place: {some_of(extra)}. "
                "Mend the config or, to drop them, load the model with transformers and save it again."
            )
        if not self.files.remote:
            for name in self._stored_shapes:
                self._check_stored(weights, name)

    def _check_stored(self, weights: Weights, name: str) -> torch.dtype:
        shape, dtype = weights.stored(name)
        where = f"{name} in {self.files.describe(weights.places[name].file)}"
        if not isinstance(dtype, torch.dtype):
            raise UserError(f"{where} is quantised ({dtype}). Use the model's 16-bit or 32-bit weights.")
        if shape != self._stored_shapes[name]:
            raise UserError(
                f"{where} has the shape {list(shape)}, but {CONFIG} calls for {list(self._stored_shapes[name])}. "
                "Use the config that belongs to these weights."
            )
        return dtype

    def _find_dtype(self) -> torch.dtype:
        stated = self.config.dtype if self.config.dtype in FLOAT_TYPES.values() else None
        if self.weights is None:
            return stated or torch.float32
        # A config may be wrong about it, but only safetensors can be looked into without being fetched.
        if stated and self.files.remote and not self.weights.places[TYPICAL_WEIGHT].file.endswith(".safetensors"):
            return stated
        return self._check_stored(self.weights, TYPICAL_WEIGHT)

    def _check_head_is_tied(self, weights: Weights) -> None:
        # By checksum, so that only one of the two is in memory at a time.
        if _checksum(weights.read(HEAD)) != _checksum(weights.read(EMBEDDING)):
            raise UserError(
                f"{self.files.describe(CONFIG)} ties the head to the embedding, but the stored {HEAD} differs from "
                f'{EMBEDDING}. Set "tie_word_embeddings": false there to train the two as they are stored.'
            )
        del weights.places[HEAD]

    def _grow(self, table: torch.Tensor) -> torch.Tensor:
        """Start each new token at the mean of the old ones, which disturbs the model's predictions least."""
        first_new, end = min(self._vocabulary.size_before, len(table)), self._tokens
        if first_new >= end:
            return table
        # NumPy adds in one order, whatever the number of threads.
        total = sum(np.sum(rows.double().numpy(), axis=0) for rows in table[:first_new].split(ROWS_AT_ONCE))
        if end > len(table):
            table = torch.cat([table, table.new_empty(end - len(table), table.shape[1])])
        table[first_new:end] = torch.as_tensor(total / first_new)
        return table

    def _draw(self, name: str) -> torch.Tensor:
        """transformers' initialisation, from a generator of the parameter's own so that the layout does not matter."""
        shape = self.shapes(0)[EMBEDDING] if name in (EMBEDDING, HEAD) else self._stored_shapes[name]
        if len(shape) == 1:
            is_zero = name.endswith(".bias") or family_of(self.config).norms_add_one
            return torch.full(shape, 0.0 if is_zero else 1.0, dtype=self.dtype)
        tensor = torch.empty(shape, dtype=self.dtype)
        tensor.normal_(std=self.config.initializer_range, generator=generator_for(name, self._seed))
        pad = self.config.pad_token_id
        if name == EMBEDDING and pad is not None and pad < len(tensor):
            tensor[pad] = 0
        return tensor


def _checksum(table: torch.Tensor) -> bytes:
    checksum = hashlib.sha256()
    for rows in table.split(ROWS_AT_ONCE):
        checksum.update(rows.float().numpy())
    return checksum.digest()
