"""Reading a model's config.json, and refusing what cannot be trained exactly."""

import copy
from typing import Any

from transformers import LlamaConfig
from transformers.activations import ACT2CLS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..general_util.errors import UserError

SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
]
ARITHMETIC = ["hidden_act", "rms_norm_eps", "tie_word_embeddings", "attention_bias", "mlp_bias"]
# These point at code and files that do not travel with the saved model.
LEFT_BEHIND = {"auto_map", "custom_pipelines", "transformers_weights", "name_or_path"}


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without what belongs to the machine that saved them, such as `_name_or_path`."""
    return {key: value for key, value in settings.items() if not key.startswith("_") and key not in LEFT_BEHIND}


def parse_config(settings: dict[str, Any], where: str) -> LlamaConfig:
    if (model_type := settings.get("model_type")) != "llama":
        raise UserError(f"{where} has model_type {model_type!r}. pipetune trains only models whose type is 'llama'.")
    if settings.get("quantization_config"):
        raise UserError(f"{where} describes a quantised model. Use the model's 16-bit or 32-bit weights.")
    try:
        config = LlamaConfig.from_dict(copy.deepcopy(portable(settings)))
    except Exception as error:  # its checks raise anything from KeyError to huggingface_hub's own classes
        raise UserError(f"{where} is not a valid LLaMA config: {' '.join(str(error).split())}") from error
    for key in SIZES:
        if getattr(config, key) < 1:
            raise UserError(f"{where} has {key}={getattr(config, key)}. It must be at least 1.")
    if config.num_attention_heads % config.num_key_value_heads:
        raise UserError(f"{where}: num_attention_heads must be a multiple of num_key_value_heads.")
    if config.hidden_act not in ACT2CLS:
        raise UserError(f"{where} has hidden_act {config.hidden_act!r}, which transformers does not know.")
    if (rope_type := config.rope_parameters["rope_type"]) not in ["default", *ROPE_INIT_FUNCTIONS]:
        raise UserError(f"{where} has the RoPE type {rope_type!r}, which transformers does not know.")
    return config


def fixed_rope_length(config: LlamaConfig) -> int | None:
    """Beyond this length, some RoPE types choose their frequencies by the longest sequence in the batch."""
    rope_type = config.rope_parameters["rope_type"]
    if rope_type == "dynamic":
        return config.max_position_embeddings
    return config.rope_parameters["original_max_position_embeddings"] if rope_type == "longrope" else None


def context_length(config: LlamaConfig) -> int:
    """The most tokens that the model is made for. With scaled RoPE, a config may state the length before scaling."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] in ("linear", "yarn"):
        unscaled = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(unscaled * (rope.get("factor") or 1)))
    return fixed_rope_length(config) or stated


def check_rope_is_fixed(config: LlamaConfig, max_seq_length: int, name: str) -> None:
    rope_type, limit = config.rope_parameters["rope_type"], fixed_rope_length(config)
    if limit and max_seq_length > limit:
        raise UserError(
            f"{name} uses {rope_type} RoPE scaling, whose frequencies change beyond {limit} tokens. With "
            f"max_seq_length={max_seq_length}, an example's numbers would depend on the examples next to it. "
            f"Set max_seq_length={limit} or less."
        )


def describe_architecture(config: LlamaConfig) -> dict[str, Any]:
    rope = {key: value for key, value in config.rope_parameters.items() if key != "type" and value is not None}
    if rope["rope_type"] in ("dynamic", "yarn", "longrope"):
        rope["max_position_embeddings"] = config.max_position_embeddings
    return {"model_type": "llama", **{key: getattr(config, key) for key in SIZES + ARITHMETIC}, "rope": rope}
