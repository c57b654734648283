"""Which of a model's parameters belong to which pipeline layer, and what the files are called.

A model with L blocks has the layers 0 (embedding), 1..L (blocks) and L + 1 (final norm and head).
"""

import copy

import torch
from transformers import PreTrainedConfig

from .families import family_of

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"

Shape = tuple[int, ...]

_SHAPING = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_BLOCKS: dict[tuple[str, ...], dict[str, Shape]] = {}


def block_prefix(layer: int) -> str:
    return f"model.layers.{layer - 1}."


def layer_file(layer: int, layer_count: int, stem: str = "model") -> str:
    return f"{stem}-{layer + 1:05d}-of-{layer_count:05d}.safetensors"


def layer_shapes(config: PreTrainedConfig, layer: int) -> dict[str, Shape]:
    """The parameters that the layer's file stores. A tied head is stored once, as the embedding."""
    if not 0 <= layer <= config.num_hidden_layers + 1:
        raise IndexError(f"a model of {config.num_hidden_layers} blocks has no pipeline layer {layer}")
    table = (config.vocab_size, config.hidden_size)
    if layer == 0:
        return {EMBEDDING: table}
    if layer <= config.num_hidden_layers:
        return {block_prefix(layer) + name: shape for name, shape in _block_shapes(config).items()}
    norm: dict[str, Shape] = {FINAL_NORM: (config.hidden_size,)}
    return norm if config.tie_word_embeddings else norm | {HEAD: table}


def _block_shapes(config: PreTrainedConfig) -> dict[str, Shape]:
    """A block's parameters, as transformers builds it. All blocks of a model are alike."""
    key = config.model_type, *(repr(getattr(config, name, None)) for name in _SHAPING + family_of(config).settings)
    if key not in _BLOCKS:
        with torch.device("meta"):
            block = family_of(config).part("DecoderLayer")(copy.deepcopy(config), 0)
        _BLOCKS[key] = {name: tuple(parameter.shape) for name, parameter in block.named_parameters()}
    return _BLOCKS[key]
