"""Stand-ins for flash-attn 2.8.3, 3 and 4.0.0b43: each one's module, order of parameters, limits and return value."""

import sys
import tempfile
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import torch

from .kernels import attention_weights, by_head, check_flash, require
from .state import Device, calls

LENGTHS = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
COMMON = ["softmax_scale", "causal", "window_size", "softcap", "deterministic"]
# The parameters that may be given by position after q, k and v, and the further ones that are simulated.
PARAMETERS = {
    2: ([*LENGTHS, "dropout_p"], COMMON),
    3: ([*LENGTHS, "seqused_q"], COMMON),
    4: (["qv", *LENGTHS], COMMON),
}
MODULES = {2: "flash_attn", 3: "flash_attn_interface", 4: "flash_attn.cute"}
MAJORS = {2: (8, 9, 10, 11, 12), 3: (8, 9), 4: (9, 10, 11, 12)}


def _function(generation):
    by_position, by_name = PARAMETERS[generation]

    def flash_attn_varlen_func(q, k, v, *args, **kwargs):
        given = dict(zip(by_position, args, strict=False)) | kwargs
        if unknown := given.keys() - {*by_position, *by_name}:
            raise TypeError(f"flash_attn_varlen_func() got an unexpected keyword argument {unknown.pop()!r}")
        lengths, dropout, cap = [given[name] for name in LENGTHS], given.get("dropout_p", 0), given.get("softcap", 0)
        window, major = given.get("window_size", (-1, -1)), Device.capability[0]
        check_flash(q, k, v, *lengths)
        require(major in MAJORS[generation], f"flash-attn {generation} has no kernel for this GPU")
        require(not (dropout and cap), "capped scores have no dropout")
        require(generation == 4 or None not in window, "window_size must be two numbers")
        require(not (generation == 4 and major == 12 and given.get("deterministic")), "no deterministic backward pass")
        calls[f"flash-attn {generation}"] += 1
        weights = attention_weights(q, k, *lengths[:2], given.get("softmax_scale"), given.get("causal"), *window, cap)
        output = (torch.nn.functional.dropout(weights, dropout) @ by_head(v, q)).transpose(0, 1).to(q.dtype)
        return (output, None) if generation == 4 else output

    return flash_attn_varlen_func


def add_module(name):
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__, module.__path__ = ModuleSpec(name, None), []
    return module


_folders = []


def install(machine):
    sys.modules.update(dict.fromkeys(MODULES.values()))  # hides the real ones
    if 4 in machine.flash:
        add_module("flash_attn")  # an empty namespace package, unless generation 2 is there too
        _folders.append(tempfile.TemporaryDirectory(prefix="flash-attn-"))
        record = Path(_folders[-1].name, "flash_attn_4-4.0.0b43.dist-info")
        record.mkdir()
        (record / "METADATA").write_text("Name: flash-attn-4\nVersion: 4.0.0b43\n")
        sys.path.append(_folders[-1].name)
    for generation in machine.flash:
        add_module(MODULES[generation]).flash_attn_varlen_func = _function(generation)
