"""Causal attention inside each example of a packed row, with no S x S mask."""

import importlib
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from ..general_util.errors import UserError

IMPLEMENTATION = "pipetune_packed"


@dataclass(frozen=True)
class Boundaries:
    """Where the examples of a micro-batch lie."""

    lengths: list[int]
    offsets: Tensor  # int32, on the device: each example's start, then the total length

    @classmethod
    def from_positions(cls, positions: Tensor) -> "Boundaries":
        edges = [*(positions == 0).nonzero().flatten().tolist(), len(positions)]
        lengths = [end - start for start, end in itertools.pairwise(edges)]
        return cls(lengths, torch.tensor(edges, dtype=torch.int32, device=positions.device))


Kernel = Callable[[Tensor, Tensor, Tensor, Boundaries, float, float], Tensor]
"""(query, key, value, boundaries, scale, dropout) -> output. Tensors are [tokens, heads, head size]."""

CACHED_ATTENTION: ContextVar[Callable[[int, Tensor, Tensor, Tensor, Kernel, float], Tensor] | None] = ContextVar(
    "cached_attention", default=None
)
"""Set while generating: (layer, query, key, value, kernel, scale) -> output. Users' wrappers pass on no arguments."""


def per_example_sdpa(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float, dropout: float
) -> Tensor:
    if query.is_cuda:  # given shared heads, CUDA can fall back to a kernel that builds the S x S scores
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    outputs = []
    for example in zip(*(part.split(boundaries.lengths) for part in (query, key, value)), strict=True):
        q, k, v = (part.transpose(0, 1).unsqueeze(0) for part in example)
        output = nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, dropout_p=dropout, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def torch_varlen(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float, dropout: float
) -> Tensor:
    offsets, longest = boundaries.offsets, max(boundaries.lengths)
    output = varlen_attn(
        query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=(-1, 0), enable_gqa=True
    )
    assert isinstance(output, Tensor)
    return output


def flash_varlen(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Boundaries, scale: float, dropout: float
) -> Tensor:
    offsets, longest = boundaries.offsets, max(boundaries.lengths)
    return importlib.import_module("flash_attn").flash_attn_varlen_func(
        *(query, key, value, offsets, offsets, longest, longest),
        dropout_p=dropout,
        softmax_scale=scale,
        causal=True,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )


def choose_kernel(setting: str, model_config: Any, device: torch.device, dtype: torch.dtype) -> Kernel:
    obstacle = _varlen_obstacle(model_config.head_dim, device, dtype)
    flash_obstacle = obstacle or _flash_import_obstacle()
    if setting == "flash" and flash_obstacle:
        raise UserError(f"attention=flash cannot run here: {flash_obstacle}. Use attention=auto.")
    if setting != "sdpa" and not flash_obstacle:
        return flash_varlen
    # torch's variable-length kernel has no dropout.
    return per_example_sdpa if obstacle or model_config.attention_dropout else torch_varlen


def _varlen_obstacle(head_size: int, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "it needs a GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere GPU or a newer one"
    if dtype == torch.float32:
        return "it needs precision=bf16 or fp16"
    if head_size % 8 or head_size > 256:
        return f"it does not take heads of size {head_size}"
    return None


def _flash_import_obstacle() -> str | None:
    try:
        importlib.import_module("flash_attn")
    except ImportError as error:
        return f"flash-attn cannot be imported ({error})"
    return None


@torch.compiler.disable  # the lengths change with every micro-batch, and would each be compiled anew
def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    dropout: float,
    scaling: float,
    boundaries: Boundaries,
    kernel: Kernel,
    **unused: Any,
) -> tuple[Tensor, None]:
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    if attend := CACHED_ATTENTION.get():
        return attend(module.layer_idx, query, key, value, kernel, scaling).unsqueeze(0), None
    return kernel(query, key, value, boundaries, scaling, dropout).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
