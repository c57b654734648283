"""Translating the keys of the model, its adapter, its precision and its objective."""

from .draft import Draft, as_list

_PEFT_RANK = 8
_PREFERENCE_LOSSES = ("sigmoid", "ipo", "simpo", "orpo")


def model(draft: Draft) -> None:
    for name in ("model_name_or_path", "base_model", "model_name", "model_path", "pretrained_model_name_or_path"):
        draft.carry(name, "model_name_or_path")
    revision = draft.take("model_revision", "revision_of_model")
    if revision and revision != "main" and "model_name_or_path" in draft.ours:
        draft.ours["model_name_or_path"] = f"{draft.ours['model_name_or_path']}@{revision}"
    if adapter := draft.take("adapter_name_or_path", "lora_model_dir"):
        draft.put("lora.base", draft.ours.get("model_name_or_path"))
        draft.put("model_name_or_path", adapter)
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
    overrides = draft.take("overrides_of_model_config") or {}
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
    ligers = (
        "use_liger_kernel",
        "use_liger",
        "enable_liger_kernel",
        "liger_rms_norm",
        "liger_rope",
        "liger_glu_activation",
    )
    if any([draft.take(name) for name in ligers]):
        draft.put("liger", True)
    if (compiled := draft.take("torch_compile")) is not None:
        draft.put("compile", bool(compiled))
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
    elif fp16 is True and bf16 != "auto":
        draft.put("precision", "fp16")
    elif bf16 is False and not fp16:
        draft.put("precision", "fp32")
    if is_pure:
        draft.notes.changed.append(
            "pure_bf16: pipetune keeps fp32 master weights and moments, which take more memory. "
            "See optimizer_precision=bf16."
        )


def quantization(draft: Draft) -> None:
    bits, is_4_bit = draft.take("quantization_bit"), draft.take("load_in_4bit")
    kind, method = draft.take("bnb_4bit_quant_type"), draft.take("quantization_method")
    draft.skip("4-bit scales are always quantised too", "use_bnb_nested_quant")
    if bits not in (None, 4):
        draft.cannot("quantization_bit", "the only quantisation is quantize=nf4")
    if bits == 4 or is_4_bit:
        draft.put("quantize", "nf4")
        if other := next((each for each in (kind, method) if each not in (None, "nf4", "bnb", "bitsandbytes")), None):
            draft.notes.changed.append(f"The base is held in bitsandbytes' NF4, and not in {other}.")


def lora(draft: Draft) -> None:
    kind = draft.take("adapter", "finetuning_type")
    is_default = kind is None and draft.has("lora_rank", "lora_target")  # LoRA is LLaMA-Factory's default.
    if kind not in (None, "lora", "qlora", "full"):
        draft.cannot(f"the method {kind}", "pipetune trains all parameters, or LoRA")
    if not (draft.take("use_peft") or is_default or kind in ("lora", "qlora")):
        draft.skip(
            "the file does not turn LoRA on",
            *[name for name in draft.left if name.startswith("lora_")],
            "additional_target",
        )
        return
    if kind == "qlora":
        draft.put("quantize", "nf4")
    for name in ("lora_r", "lora_rank"):
        draft.carry(name, "lora.rank")
    if "lora.rank" not in draft.ours:
        draft.put("lora.rank", _PEFT_RANK)
        draft.notes.changed.append(f"The file has no rank, so lora.rank is {_PEFT_RANK}, as in peft.")
    targets = as_list(draft.take("lora_target_modules", "lora_target"))
    takes_all = draft.take("lora_target_linear") or targets in (["all"], ["all-linear"])
    if targets and not takes_all:
        draft.put("lora.targets", targets)
    elif not takes_all and kind is None and not is_default:
        draft.notes.changed.append(
            "LoRA goes on all linear layers. For peft's default, set lora.targets=[q_proj,v_proj]."
        )
    draft.put("lora.train_modules", as_list(draft.take("lora_modules_to_save", "additional_target")) or None)


def objective(draft: Draft) -> None:
    method, losses = draft.take("rl", "stage"), as_list(draft.take("loss_type", "pref_loss"))
    if method == "pt":
        draft.put("train_on", "all")
    if method is None and (draft.has("beta") or any(loss in _PREFERENCE_LOSSES for loss in losses)):
        method = "dpo"  # TRL's files do not name their trainer.
    if method not in ("dpo", *_PREFERENCE_LOSSES):
        if method not in (None, "sft", "pt"):
            draft.cannot(f"the objective {method}", "there are SFT, DPO, IPO, SimPO and ORPO")
        elif any(loss not in ("nll", "chunked_nll") for loss in losses) and not draft.has("pref_loss"):
            draft.cannot("loss_type", "write another loss as the hook pp_loss_fn (docs/hooks.md)")
        draft.skip("the objective is SFT", "rl_beta", "dpo_beta", "pref_beta", "orpo_alpha", "simpo_gamma", "ref_model")
        return
    draft.put("objective", "dpo")
    losses = losses or ["sigmoid" if method == "dpo" else method]
    if len(losses) > 1 or losses[0] not in _PREFERENCE_LOSSES:
        draft.cannot(f"the loss {', '.join(map(str, losses))}", f"dpo.loss is one of {', '.join(_PREFERENCE_LOSSES)}")
    elif losses != ["sigmoid"]:
        draft.put("dpo.loss", losses[0])
    if losses != ["simpo"]:
        draft.skip("the loss is not SimPO", "simpo_gamma")
