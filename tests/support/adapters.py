"""LoRA as peft does it."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from .reference import load_model


def save_adapter(base, folder, **options):
    """Both of its matrices are random, so that each has a gradient from the first step."""
    torch.manual_seed(1)
    settings = dict(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(load_model(base), LoraConfig(**settings | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # or the update would outweigh the base, as no trained one does
            parameter.data /= 5
    model.save_pretrained(folder)
    return folder


def with_adapter(base, folder):
    return PeftModel.from_pretrained(load_model(base), folder, is_trainable=True)
