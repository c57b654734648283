"""Reading a model's config.json, and refusing what cannot be trained exactly."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.activations import ACT2CLS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipetune.general_util.errors import UserError

from .families import FAMILIES, family_of

SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
]
MAX_BLOCKS = 2048  # far beyond any real model; a list of many more would fill the memory
ARITHMETIC = ["rms_norm_eps", "tie_word_embeddings"]
TEXT_PART = (
    " To train its text part, save that with the tokenizer: "
    "AutoModelForCausalLM.from_pretrained(MODEL).model.language_model.save_pretrained(FOLDER)"
)
# These point at code and files that do not travel with the saved model.
LEFT_BEHIND = {"auto_map", "custom_pipelines", "transformers_weights", "name_or_path"}


def portable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without what belongs to the machine that saved them, such as `_name_or_path`."""
    return {key: value for key, value in settings.items() if not key.startswith("_") and key not in LEFT_BEHIND}


def parse_config(settings: dict[str, Any], where: str) -> PreTrainedConfig:
    if not isinstance(model_type := settings.get("model_type"), str) or model_type not in FAMILIES:
        raise UserError(
            f"{where} has model_type {model_type!r}. pipetune trains only these types: {', '.join(FAMILIES)}."
            + TEXT_PART * (model_type == "gemma3")
        )
    family = FAMILIES[model_type]
    if model_type == "mistral" and "layer_types" in settings:
        raise UserError(f"{where} has layer_types, so transformers reads it as a Ministral, which pipetune lacks.")
    if settings.get("use_bidirectional_attention"):
        raise UserError(f"{where} has use_bidirectional_attention, and pipetune trains only causal models.")
    if settings.get("quantization_config"):
        raise UserError(f"{where} describes a quantised model. Use the model's 16-bit or 32-bit weights.")
    if isinstance(blocks := settings.get("num_hidden_layers"), int) and blocks > MAX_BLOCKS:
        raise UserError(f"{where} has num_hidden_layers={blocks}, which is more than {MAX_BLOCKS:,}. Check that file.")
    try:
        config = family.config_class.from_dict(copy.deepcopy(portable(settings)))
        if getattr(config, "head_dim", None) is None:  # some families leave it to their layers
            config.head_dim = config.hidden_size // config.num_attention_heads
    except Exception as error:  # its checks raise anything from KeyError to huggingface_hub's own classes
        raise UserError(f"{where} is not a valid {family.name} config: {' '.join(str(error).split())}") from error
    for key in SIZES:
        if getattr(config, key) < 1:
            raise UserError(f"{where} has {key}={getattr(config, key)}. It must be at least 1.")
    if config.num_attention_heads % config.num_key_value_heads:
        raise UserError(f"{where}: num_attention_heads must be a multiple of num_key_value_heads.")
    for key in {"hidden_act", "hidden_activation"}.intersection(family.settings):
        if getattr(config, key) not in ACT2CLS:
            raise UserError(f"{where} has {key} {getattr(config, key)!r}, which transformers does not know.")
    if "sliding_window" in family.settings:
        _check_window(config, where)
    for rope in _ropes(config).values():
        if rope["rope_type"] not in ["default", *ROPE_INIT_FUNCTIONS]:
            raise UserError(f"{where} has the RoPE type {rope['rope_type']!r}, which transformers does not know.")
    return config


def _check_window(config: PreTrainedConfig, where: str) -> None:
    kinds = set(config.layer_types) if "layer_types" in family_of(config).settings else set()
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UserError(f"{where} has layer_types of {sorted(others)}. pipetune has only full and sliding attention.")
    if (config.sliding_window is not None or "sliding_attention" in kinds) and (config.sliding_window or 0) < 1:
        raise UserError(f"{where} has sliding_window={config.sliding_window}. It must be at least 1.")


def _ropes(config: PreTrainedConfig) -> dict[str, dict[str, Any]]:
    """The RoPE settings by the type of layer, or under "" for all layers."""
    if family_of(config).rope_by_layer_type:
        return {kind: config.rope_parameters[kind] for kind in sorted(set(config.layer_types))}
    return {"": config.rope_parameters}


def fixed_rope_length(config: PreTrainedConfig) -> int | None:
    """Beyond this length, some RoPE types choose their frequencies by the longest sequence in the batch."""
    limits = [
        config.max_position_embeddings if rope["rope_type"] == "dynamic" else rope["original_max_position_embeddings"]
        for rope in _ropes(config).values()
        if rope["rope_type"] in ("dynamic", "longrope")
    ]
    return min(limits, default=None)


def context_length(config: PreTrainedConfig) -> int:
    """The most tokens that the model is made for. With scaled RoPE, a config may state the length before scaling."""
    rope, stated = _ropes(config).get(""), config.max_position_embeddings
    if rope and rope["rope_type"] in ("linear", "yarn"):
        unscaled = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(unscaled * (rope.get("factor") or 1)))
    return fixed_rope_length(config) or stated


def check_rope_is_fixed(config: PreTrainedConfig, max_seq_length: int, name: str) -> None:
    rope_type = " and ".join(sorted({rope["rope_type"] for rope in _ropes(config).values()} - {"default"}))
    limit = fixed_rope_length(config)
    if limit and max_seq_length > limit:
        raise UserError(
            f"{name} uses {rope_type} RoPE scaling, whose frequencies change beyond {limit} tokens. With "
            f"max_seq_length={max_seq_length}, an example's numbers would depend on the examples next to it. "
            f"Set max_seq_length={limit} or less."
        )


def describe_architecture(config: PreTrainedConfig) -> dict[str, Any]:
    ropes = {}
    for kind, given in _ropes(config).items():
        rope = ropes[kind] = {key: value for key, value in given.items() if key != "type" and value is not None}
        if rope["rope_type"] in ("dynamic", "yarn", "longrope"):
            rope["max_position_embeddings"] = config.max_position_embeddings
    keys = ["model_type", *SIZES, *ARITHMETIC, *family_of(config).settings]
    return {key: getattr(config, key) for key in keys} | {"rope": ropes.get("", ropes)}
