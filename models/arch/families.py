"""The model families, and where each differs from LLaMA. docs/models.md shows how to add one.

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
    name: str  # the start of its classes' names; in lower case, transformers' folder
    settings: tuple[str, ...]  # the config keys that decide its results, besides sizes, tying and RoPE
    like_llama: tuple[Fused, ...] = ("norm", "gate", "rotate")  # what our kernels may compute
    config_name: str = ""  # if it is not the name and "Config"
    scales_embedding: bool = False  # by the root of the width
    norms_add_one: bool = False  # to their weights, which therefore start at 0
    rope_by_layer_type: bool = False

    @property
    def config_class(self) -> Any:
        return getattr(transformers, self.config_name or f"{self.name}Config")

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name.lower()}.modeling_{self.name.lower()}"

    def part(self, part: Part) -> Any:
        return getattr(importlib.import_module(self.module), self.name + part)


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
}
"""By `model_type`."""


def family_of(config: Any) -> Family:
    return FAMILIES[config.model_type]


def final_cap(config: Any) -> float | None:
    """Logits become cap x tanh(logits / cap). A stray key in another family's config counts for nothing."""
    return config.final_logit_softcapping if "final_logit_softcapping" in family_of(config).settings else None
