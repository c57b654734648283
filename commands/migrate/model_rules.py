"""Translating the keys of the model, its kernels and its precision."""

from .draft import Draft, as_list
from .refusals import refusal


def model(draft: Draft) -> None:
    for name in ("model_name_or_path", "base_model", "model_name", "model_path", "pretrained_model_name_or_path"):
        draft.carry(name, "model_name_or_path")
    revision = draft.take("model_revision", "revision_of_model")
    if revision and revision != "main" and "model_name_or_path" in draft.ours:
        draft.ours["model_name_or_path"] = f"{draft.ours['model_name_or_path']}@{revision}"
    if adapters := as_list(draft.take("adapter_name_or_path", "lora_model_dir")):
        if len(adapters) > 1 or draft.take("create_new_adapter"):
            raise refusal(
                "merging an adapter before it trains",
                "adapter_name_or_path",
                "Merge it with `pipetune export`, and name the result as the model.",
            )
        draft.ours["lora.base"] = draft.ours.get("model_name_or_path")
        draft.replace("model_name_or_path", adapters[0])
    tokens = [
        each
        for name in ("tokens", "add_tokens", "add_special_tokens", "new_special_tokens")
        for each in as_list(draft.take(name))
    ]
    if isinstance(draft.value("special_tokens"), dict):
        special = draft.take("special_tokens")
        draft.put("eos_token", special.pop("eos_token", None))
        tokens += as_list(special.pop("additional_special_tokens", None))
        special.pop("pad_token", None)  # Nothing is padded.
        if special:
            draft.cannot(f"special_tokens.{', '.join(special)}", "of the special tokens, only the end token can be set")
    overrides = draft.take("overrides_of_model_config", "model_config") or {}
    if isinstance(rope := draft.take("rope_scaling"), dict):
        overrides = overrides | {"rope_scaling": rope}
    elif rope:
        draft.cannot("rope_scaling without a factor", "give both as model_overrides.rope_scaling (docs/parallelism.md)")
    draft.put("model_overrides", overrides or None)
    draft.put("extended_vocab", tokens or None)


def kernels(draft: Draft) -> None:
    if draft.take("sdp_attention"):
        draft.put("attention", "sdpa")
    draft.skip(
        "attention=auto takes the fastest kernel that is installed",
        *("attn_implementation", "flash_attention", "enable_flash_attention", "flash_attn"),
    )
    if draft.value("tf32") == "auto":
        draft.skip("it is off unless true", "tf32")
    if (offloads := draft.take("activation_offloading")) is not None:  # axolotl names a way of doing so.
        draft.put("offload_activations", bool(offloads))
    if (recomputes := draft.take("gradient_checkpointing", "activation_checkpoint_interval")) is not None:
        draft.put("activation_checkpointing", bool(recomputes))
    if draft.take("disable_gradient_checkpointing"):
        draft.put("activation_checkpointing", False)
    if draft.take("no_cuda", "use_cpu") is True:
        draft.put("device", "cpu")


def precision(draft: Draft) -> None:
    bf16, fp16 = draft.take("bf16", "bfloat16"), draft.take("fp16", "float16")
    fp16_means_bf16, is_pure = draft.take("fp16_bfloat16"), draft.take("pure_bf16")
    if bf16 is True or is_pure or (fp16 is True and fp16_means_bf16):
        draft.put("precision", "bf16")
    elif fp16 is True:
        draft.put("precision", "fp16")
    elif (bf16 is False and not fp16) or draft.take("float32"):
        draft.put("precision", "fp32")
    if is_pure:
        draft.notes.changed.append(
            "pure_bf16: pipetune keeps fp32 master weights and moments, which take more memory. "
            "See optimizer_precision=bf16."
        )


def quantization(draft: Draft) -> None:
    bits, is_4_bit = draft.take("quantization_bit"), draft.take("load_in_4bit")
    kind, method = draft.take("bnb_4bit_quant_type", "quantization_type"), draft.take("quantization_method")
    draft.skip("4-bit scales are always quantised too", "use_bnb_nested_quant", "double_quantization")
    if bits not in (None, 4):
        draft.cannot("quantization_bit", "the only quantisation is quantize=nf4")
    if bits == 4 or is_4_bit:
        draft.put("quantize", "nf4")
        if other := next((each for each in (kind, method) if each not in (None, "nf4", "bnb", "bitsandbytes")), None):
            draft.notes.changed.append(f"The base is held in bitsandbytes' NF4, and not in {other}.")
