"""The listed model families, which the tests hold against transformers. Any other type has to prove itself.

A block is transformers' own decoder layer. Its biases, extra norms, sliding window and capped scores come with it.
"""

import importlib
from dataclasses import dataclass
from typing import Any, Literal

import transformers

Part = Literal["DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding"]
Fused = Literal["norm", "gate", "rotate"]


@dataclass(frozen=True)
class Family:
    name: str  # the start of its classes' names
    settings: tuple[str, ...] = ()  # the keys that decide its results, besides sizes, tying and RoPE; by default all
    like_llama: tuple[Fused, ...] = ("norm", "gate", "rotate")  # what our kernels may compute
    config_name: str = ""  # if it is not the name and "Config"
    scales_embedding: bool = False  # by the root of the width
    norms_add_one: bool = False  # to all their weights, which therefore start at 0
    rope_by_layer_type: bool = False
    folder: str = ""  # in transformers, if it is not the name in lower case
    splits: bool = True  # whether tensor parallelism can split its blocks
    has_router_loss: bool = False  # whether transformers defines a balancing loss for it
    scales_blocks: bool = False  # a block multiplies its whole output, the residual too

    @property
    def config_class(self) -> Any:
        return getattr(transformers, self.config_name or f"{self.name}Config")

    @property
    def module(self) -> str:
        folder = self.folder or self.name.lower()
        return f"transformers.models.{folder}.modeling_{folder}"

    def part(self, part: Part) -> Any:
        return getattr(importlib.import_module(self.module), self.name + part)


def _sparse(name: str, folder: str, has_router_loss: bool = True, **differences: Any) -> Family:
    return Family(name, folder=folder, splits=False, has_router_loss=has_router_loss, **differences)


_QWEN = ("hidden_act", "sliding_window", "layer_types")
_GEMMA = ("hidden_activation", "attention_bias", "sliding_window", "layer_types", "query_pre_attn_scalar")
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")

FAMILIES = {
    "llama": Family("Llama", ("hidden_act", "attention_bias", "mlp_bias")),
    "mistral": Family("Mistral", ("hidden_act", "sliding_window")),
    "qwen2": Family("Qwen2", _QWEN),
    "qwen3": Family("Qwen3", (*_QWEN, "attention_bias")),
    "gemma2": Family("Gemma2", _GEMMA + _CAPS, ("rotate",), scales_embedding=True, norms_add_one=True),
    "gemma3_text": Family(
        "Gemma3",
        _GEMMA + _CAPS,
        ("rotate",),
        config_name="Gemma3TextConfig",
        scales_embedding=True,
        norms_add_one=True,
        rope_by_layer_type=True,
    ),
    "phi3": Family("Phi3", ("hidden_act", "sliding_window"), ("norm",)),
    "gemma4_text": Family(
        "Gemma4Text", like_llama=(), folder="gemma4", scales_embedding=True, scales_blocks=True, splits=False
    ),
    "qwen3_5_text": Family("Qwen3_5", like_llama=("gate",), config_name="Qwen3_5TextConfig", splits=False),
    "glm4": Family("Glm4", like_llama=("norm",)),
    "olmo2": Family("Olmo2", like_llama=("gate",), splits=False),
    "olmo3": Family("Olmo3", like_llama=("gate",), splits=False),
    "smollm3": Family("SmolLM3"),
    "ministral3": Family("Ministral3"),
    "granite": Family("Granite"),
    "mixtral": _sparse("Mixtral", "mixtral"),
    "qwen2_moe": _sparse("Qwen2Moe", "qwen2_moe"),
    "qwen3_moe": _sparse("Qwen3Moe", "qwen3_moe"),
    "qwen3_5_moe_text": _sparse("Qwen3_5Moe", "qwen3_5_moe", like_llama=("gate",), config_name="Qwen3_5MoeTextConfig"),
    "olmoe": _sparse("Olmoe", "olmoe"),
    "glm4_moe": _sparse("Glm4Moe", "glm4_moe", like_llama=("norm", "gate"), has_router_loss=False),
    "deepseek_v3": _sparse("DeepseekV3", "deepseek_v3", like_llama=("norm", "gate"), has_router_loss=False),
    "gpt_oss": _sparse("GptOss", "gpt_oss", like_llama=()),
}
"""By `model_type`."""

WRAPPERS = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "mistral3": ("mistral", "ministral3"),
}
"""The listed types that hold a text model beside a vision tower, and the types of that text model."""

UNLISTED = Family("", like_llama=(), splits=False)


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, UNLISTED)


def setting(config: Any, key: str) -> Any:
    """A key's value, or None if the model does not read it: a stray key in a config counts for nothing."""
    listed = family_of(config).settings
    return getattr(config, key) if (key in listed if listed else hasattr(type(config), key)) else None


def final_cap(config: Any) -> float | None:
    """Logits become cap x tanh(logits / cap)."""
    return setting(config, "final_logit_softcapping")


def logit_scale(config: Any) -> float:
    """The factor on the logits, in Cohere's spelling or Granite's."""
    return (setting(config, "logit_scale") or 1) / (setting(config, "logits_scaling") or 1)


def has_rope_by_layer_type(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None) or ()
    return family_of(config).rope_by_layer_type or any(kind in (rope_of(config) or ()) for kind in kinds)


def rope_of(config: Any) -> dict[str, Any] | None:
    return getattr(config, "rope_parameters", None)
