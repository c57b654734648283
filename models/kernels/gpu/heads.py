"""From the q/k/v matmul's output to attention's inputs: the heads' norms, clipping and RoPE.

A program has a group of one token's heads. The query heads may take several groups; the keys take one, and so do the
values. It holds them as two tiles [heads, head size / 2]: the first and the second number of each pair that RoPE
rotates. What is not rotated, such as the values, is paired up too, with an angle of 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipetune.models.kernels.interface import QKV, Angles, Heads

from .sizes import SUMMING_PROGRAMS, padded, warps_for

USUAL_GROUP = 8  # heads


@triton.jit
def _section(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's tensor, its heads for a token, those before it in the packed row, and the group's first."""
    section = tl.program_id(1) - (QUERIES - 1) // GROUP  # 1 for the keys and 2 for the values
    tensor, count, before, start = query, QUERIES, 0, tl.program_id(1) * GROUP
    if section == 1:
        tensor, count, before, start = key, KEYS, QUERIES, 0
    if section == 2:
        tensor, count, before, start = value, KEYS, QUERIES + KEYS, 0
    return tensor, count, before, start


@triton.jit
def _columns(pairs: tl.tensor, HALF: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr) -> tuple[Any, ...]:
    """Where the two numbers of each pair lie in a head."""
    if INTERLEAVED:
        first, second = 2 * pairs, 2 * pairs + 1
    elif ROTATED % HALF == 0:
        first, second = pairs, pairs + HALF
    else:
        first = tl.where(pairs < ROTATED, pairs, pairs + ROTATED)
        second = tl.where(pairs < ROTATED, pairs + ROTATED, pairs + HALF)
    return first, second


@triton.jit
def _mean(sums: tl.tensor, count: tl.tensor, HALF: tl.constexpr, NORM: tl.constexpr) -> tl.tensor:
    """Over what one norm covers. `sums` has both numbers of each pair added up."""
    return tl.sum(sums) / (2 * HALF * count) if NORM == "width" else tl.sum(sums, 1, keep_dims=True) / (2 * HALF)


@triton.jit(do_not_specialize=["tokens"])
def _heads(
    packed: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    for_packed: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    CLIP: tl.constexpr,
) -> None:
    """Given `for_packed`, this is the backward pass, and `query`, `key` and `value` are gradients that it reads."""
    SIZE: tl.constexpr = 2 * HALF
    WIDTH: tl.constexpr = (QUERIES + 2 * KEYS) * SIZE
    split, count, before, start = _section(query, key, value, QUERIES, KEYS, GROUP)
    is_value = before == QUERIES + KEYS
    heads, pairs = start + tl.arange(0, GROUP)[:, None], tl.arange(0, PAIRS)[None, :]
    first, second = _columns(pairs, HALF, ROTATED, INTERLEAVED)
    inside, in_packed = (heads < count) & (pairs < HALF), (before + heads) * SIZE
    if NORM is not None:
        weight = query_weight
        if before > 0:
            weight = key_weight
        weights, has_weight = weight + heads * (SIZE if NORM == "width" else 0), inside & ~is_value
        gain_1 = tl.load(weights + first, has_weight, 1.0 - OFFSET).to(tl.float32) + OFFSET
        gain_2 = tl.load(weights + second, has_weight, 1.0 - OFFSET).to(tl.float32) + OFFSET
        is_normed = before <= QUERIES + (KEYS if NORMS_VALUES else 0)
    for_gain_1, for_gain_2 = tl.zeros([GROUP, PAIRS], tl.float32), tl.zeros([GROUP, PAIRS], tl.float32)

    token = tl.program_id(0)
    while token < tokens:
        row = token.to(tl.int64)
        in_split = split + (row * count + heads) * SIZE
        if cos is not None:
            is_rotated = (pairs < ROTATED) & ~is_value
            cosines = tl.load(cos + row * ROTATED + pairs, is_rotated, 1.0)
            sines = tl.load(sin + row * ROTATED + pairs, is_rotated, 0.0)
        if packed is not None:
            x_1 = tl.load(packed + row * WIDTH + in_packed + first, inside, 0.0).to(tl.float32)
            x_2 = tl.load(packed + row * WIDTH + in_packed + second, inside, 0.0).to(tl.float32)
            if NORM is not None:
                scale = tl.where(is_normed, tl.rsqrt(_mean(x_1 * x_1 + x_2 * x_2, count, HALF, NORM) + EPS), 1.0)
                normed_1, normed_2 = x_1 * scale, x_2 * scale
                x_1, x_2 = normed_1 * gain_1, normed_2 * gain_2

        if for_packed is None:
            if CLIP is not None:
                x_1 = tl.clamp(x_1, -CLIP, CLIP, tl.PropagateNan.ALL)
                x_2 = tl.clamp(x_2, -CLIP, CLIP, tl.PropagateNan.ALL)
            if cos is not None:
                x_1, x_2 = x_1 * cosines - x_2 * sines, x_2 * cosines + x_1 * sines
            tl.store(in_split + first, x_1, inside)
            tl.store(in_split + second, x_2, inside)
        else:
            g_1 = tl.load(in_split + first, inside, 0.0).to(tl.float32)
            g_2 = tl.load(in_split + second, inside, 0.0).to(tl.float32)
            if cos is not None:
                g_1, g_2 = g_1 * cosines + g_2 * sines, g_2 * cosines - g_1 * sines
            if CLIP is not None:
                g_1, g_2 = tl.where(tl.abs(x_1) <= CLIP, g_1, 0.0), tl.where(tl.abs(x_2) <= CLIP, g_2, 0.0)
            if NORM is not None:
                if partial_sums is not None:
                    for_gain_1 += g_1 * normed_1
                    for_gain_2 += g_2 * normed_2
                along = tl.where(is_normed, _mean(g_1 * x_1 + g_2 * x_2, count, HALF, NORM), 0.0)
                g_1, g_2 = (g_1 * gain_1 - normed_1 * along) * scale, (g_2 * gain_2 - normed_2 * along) * scale
            tl.store(for_packed + row * WIDTH + in_packed + first, g_1, inside)
            tl.store(for_packed + row * WIDTH + in_packed + second, g_2, inside)
        token += tl.num_programs(0)

    if partial_sums is not None:
        sums = partial_sums + tl.program_id(0) * WIDTH + in_packed
        tl.store(sums + first, for_gain_1, inside)
        tl.store(sums + second, for_gain_2, inside)


def rope(packed: Tensor, angles: Angles | None, weights: Sequence[Tensor], heads: Heads) -> QKV:
    query, key, value = (packed.new_empty(packed.shape[0], count, heads.size) for count in heads.counts)
    _launch(packed, (query, key, value), angles, weights, heads)
    return query, key, value


def rope_backward(
    gradients: QKV,
    packed: Tensor | None,
    angles: Angles | None,
    weights: Sequence[Tensor],
    heads: Heads,
    *,
    trains: bool,
) -> tuple[Tensor, list[Tensor]]:
    tokens, width = gradients[0].shape[0], sum(heads.counts) * heads.size
    for_packed = gradients[0].new_empty(tokens, width)
    partial_sums = for_packed.new_empty(min(tokens, SUMMING_PROGRAMS), width, dtype=torch.float32) if trains else None
    _launch(packed, gradients, angles, weights, heads, for_packed=for_packed, partial_sums=partial_sums)
    if partial_sums is None:
        return for_packed, []
    sections = partial_sums.unflatten(1, (-1, heads.size)).split(heads.counts, dim=1)[:2]
    return for_packed, [each.sum(0).flatten() if heads.norm == "width" else each.sum((0, 1)) for each in sections]


def _launch(
    packed: Tensor | None,
    split: QKV,
    angles: Angles | None,
    weights: Sequence[Tensor],
    heads: Heads,
    *,
    for_packed: Tensor | None = None,
    partial_sums: Tensor | None = None,
) -> None:
    tokens, half, group = split[0].shape[0], heads.size // 2, padded(heads.query_heads)
    if heads.norm != "width":
        group = min(group, max(USUAL_GROUP, padded(heads.kv_heads)))
    programs = tokens if partial_sums is None else partial_sums.shape[0]
    _heads[(programs, -(-heads.query_heads // group) + 2)](
        *(packed, *split, for_packed, *(angles or (None, None)), *(weights or (None, None)), partial_sums, tokens),
        QUERIES=heads.query_heads,
        KEYS=heads.kv_heads,
        GROUP=group,
        HALF=half,
        PAIRS=padded(half),
        ROTATED=angles[0].shape[1] if angles else 0,
        INTERLEAVED=heads.interleaved,
        NORM=heads.norm,
        NORMS_VALUES=heads.norms_values,
        EPS=heads.eps,
        OFFSET=heads.offset,
        CLIP=heads.clip,
        num_warps=warps_for(group * padded(half), 256),
    )
