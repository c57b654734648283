"""Random starting values for parameters, which are the same on every rank and in every layout."""

import hashlib
from typing import Any

import torch

from .families import family_of
from .param_names import EMBEDDING, Shape

SEED_BYTES = 8


def generator_for(name: str, seed: int) -> torch.Generator:
    """Each parameter has its own generator, so its values do not depend on what else a rank draws."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:SEED_BYTES], "little"))


def draw_parameter(model_config: Any, name: str, shape: Shape, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """A parameter as transformers initialises it."""
    if len(shape) == 1:
        is_zero = name.endswith(".bias") or family_of(model_config).norms_add_one
        return torch.full(shape, 0.0 if is_zero else 1.0, dtype=dtype)
    tensor = torch.empty(shape, dtype=dtype)
    tensor.normal_(std=model_config.initializer_range, generator=generator_for(name, seed))
    pad = model_config.pad_token_id
    if name == EMBEDDING and pad is not None and pad < len(tensor):
        tensor[pad] = 0
    return tensor
