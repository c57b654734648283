"""A stand-in for the two attention operators of nvidia-cudnn-frontend 1.35.1, which counts the plans that it builds."""

import sys

import torch

from . import kernels
from .flash import add_module
from .kernels import HALVES, require
from .state import Device, calls, is_gpu, place_of

MODULE = "cudnn.sdpa.fwd.torch_op"
MASK = (
    "bool is_causal=False, bool causal_bottom_right=False, int window_left=-1, int window_right=-1, Tensor? sinks=None"
)
LENGTHS = "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_kv=None, int max_seqlen_q=0, int max_seqlen_kv=0"
SCHEMAS = {
    "sdpa_fwd": f"(Tensor q, Tensor k, Tensor v, float attn_scale, {MASK}, Tensor? seq_len_q=None, "
    f"Tensor? seq_len_kv=None, {LENGTHS}, bool return_lse=True) -> (Tensor, Tensor)",
    "sdpa_bwd": "(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor o, Tensor lse, float attn_scale, "
    f"{MASK}, {LENGTHS}, bool is_deterministic=False) -> (Tensor, Tensor, Tensor)",
}
plans = set()


def _as_flash(q, k, v, scale, causal, bottom_right, left, offsets, key_offsets, longest, most_keys, totals=()):
    """The tokens that belong to examples, and flash attention's arguments for the same mask."""
    require(Device.capability >= (8, 0) and q.dtype in HALVES, "cuDNN needs 16 bits and an Ampere GPU or a newer one")
    require(all(is_gpu(place_of(each)) for each in (offsets, key_offsets)), "cuDNN needs its offsets on the GPU")
    require(causal and len(offsets) == len(key_offsets), "only causal attention is simulated")
    # Otherwise it lines the first query up with the first key.
    require(bottom_right or torch.equal(offsets, key_offsets), "fewer queries than keys need causal_bottom_right")
    strides = tuple(part.stride() for part in (q, k, v))
    plans.add((len(offsets), longest, most_keys, q.shape[1:], k.shape[1:], strides, scale, bottom_right, left, totals))
    calls["cuDNN's plans"] = len(plans)
    options = dict(scale=scale, window_size_left=max(left - 1, -1), window_size_right=0)  # Its window counts the token.
    return int(offsets[-1]), int(key_offsets[-1]), (offsets, key_offsets, longest, most_keys), options


def _forward(q, k, v, scale, causal, bottom_right, left, right, sinks, seq_len_q, seq_len_kv, *lengths):
    *_, lengths, options = _as_flash(q, k, v, scale, causal, bottom_right, left, *lengths)
    calls["cuDNN"] += 1
    output, sums = kernels.flash_outputs(q, k, v, lengths, **options)
    return output, sums.T.unsqueeze(2).contiguous()


def _backward(gradient, q, k, v, output, sums, scale, causal, bottom_right, left, right, sinks, *lengths):
    require(gradient.shape == output.shape == q.shape and sums.shape == (*q.shape[:2], 1), "cuDNN got other shapes")
    queries, keys, lengths, options = _as_flash(
        q, k, v, scale, causal, bottom_right, left, *lengths[:4], (len(q), len(k))
    )
    beyond = [*(part[queries:] for part in (gradient, q, output, sums)), k[keys:], v[keys:]]
    require(all(part.isfinite().all() for part in beyond), "a tile may reach beyond the last example")
    found = kernels.flash_backward(
        *(gradient[:queries], q[:queries], k[:keys], v[:keys], output[:queries], sums[:queries, :, 0].T.contiguous()),
        *(*lengths, 0.0, True),
        **options,
    )
    return tuple(  # Rows outside the examples are never written.
        torch.cat([part, torch.full_like(like[len(part) :], torch.nan)])
        for part, like in zip(found, (q, k, v), strict=True)
    )


def install(machine):
    sys.modules["cudnn"] = None  # hides the real one
    if not machine.cudnn:
        return
    for end in range(1, 5):
        module = add_module(".".join(MODULE.split(".")[:end]))
    module.sdpa = module.library = torch.library.Library("cudnn", "FRAGMENT")
    for name, kernel in (("sdpa_fwd", _forward), ("sdpa_bwd", _backward)):
        module.library.define(name + SCHEMAS[name])
        kernels.REPLACED[getattr(torch.ops.cudnn, name).default] = kernel
