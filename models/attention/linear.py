"""Linear attention over packed examples. Its convolution and its recurrent state must start anew with each.

transformers' module is called once for each example, which is exact on any kernel. Where flash-linear-attention and
causal-conv1d are installed, transformers uses them, and they take a whole packed row in one call.
"""

import copy
import importlib.util
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from pipetune.models.arch.outline import Outline, is_linear_attention
from pipetune.models.kernels.trials import ROUNDINGS, failure, trial_inputs
from pipetune.models.ops.forwards import replace_forward

from .packed import Boundaries

PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}
TRIAL_LENGTHS = [70, 1, 41]  # the first is longer than a kernel's chunk

States = dict[int, Any]
"""One sequence's caches, by the id of their module."""
CACHED_STATES: ContextVar[list[tuple[int, States]] | None] = ContextVar("cached_states", default=None)
"""Set while generating: each sequence's number of tokens in this pass, and its states."""


def keep_examples_apart(decoder: nn.Module, config: Any, in_one_call: bool) -> None:
    for module in filter(is_linear_attention, decoder.modules()):
        replace_forward(module, _forward, config=config, in_one_call=in_one_call)


def _forward(
    module: Any, hidden_states: Tensor, *, config: Any, in_one_call: bool, boundaries: Boundaries, **for_attention: Any
) -> Tensor:
    forward = partial(type(module).forward, module)
    if sequences := CACHED_STATES.get():
        lengths, states = zip(*sequences, strict=True)
        caches = [own.get(id(module)) or own.setdefault(id(module), [DynamicCache(config=config)]) for own in states]
        parts = zip(hidden_states.split(lengths, dim=1), caches, strict=True)
        return torch.cat([forward(part, cache=cache) for part, (cache,) in parts], dim=1)
    if not in_one_call:
        return torch.cat([forward(part) for part in hidden_states.split(boundaries.lengths, dim=1)], dim=1)
    offsets = boundaries.offsets
    places = torch.arange(hidden_states.shape[1], dtype=offsets.dtype, device=offsets.device)
    examples = torch.bucketize(places, offsets[1:], right=True, out_int32=True).unsqueeze(0)
    on_host = torch.tensor([0, *boundaries.lengths], device="cpu").cumsum(0)  # This spares the kernel a wait.
    return forward(hidden_states, cu_seq_lens_q=offsets, cu_seqlens_cpu=on_host, seq_idx=examples)


def why_not_in_one_call(outline: Outline, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a packed row cannot go to the fast kernels whole. They are tried against a call for each example."""
    if device.type != "cuda" or dtype == torch.float32:
        return "they need a GPU and 16 bits."
    if missing := [name for module, name in PACKAGES.items() if not importlib.util.find_spec(module)]:
        return f"install {' and '.join(missing)} for them."
    first = next(module for block in outline.blocks for module in block.module.modules() if is_linear_attention(module))
    module = copy.deepcopy(first).to_empty(device="cpu")
    shapes = [(1, sum(TRIAL_LENGTHS), outline.config.hidden_size), *(each.shape for each in module.parameters())]
    hidden, *values = trial_inputs(shapes, dtype)
    for (name, parameter), value in zip(list(module.named_parameters()), values, strict=True):
        owner, _, attribute = name.rpartition(".")
        scaled = value * parameter.shape[-1] ** -0.5
        module.get_submodule(owner).register_parameter(attribute, nn.Parameter(scaled.to(device), requires_grad=False))
    positions = torch.cat([torch.arange(length, device="cpu") for length in TRIAL_LENGTHS])
    boundaries = Boundaries.from_positions(positions.to(device))

    @torch.enable_grad()
    def results(in_one_call: bool) -> Tensor:
        leaf = hidden.to(device).requires_grad_()
        output = _forward(module, leaf, config=None, in_one_call=in_one_call, boundaries=boundaries)
        return (
            torch.stack([output.detach(), *torch.autograd.grad(output, leaf, leaf.detach())]).float().flatten(1).cpu()
        )

    try:
        expected, found = results(False), results(True)
    except Exception as error:  # Other people's kernels raise anything.
        return failure(error)
    agree = (found - expected).norm(dim=1) <= ROUNDINGS * torch.finfo(dtype).eps * expected.norm(dim=1)
    return None if agree.all() else "they differ from a call for each example on a trial input."
