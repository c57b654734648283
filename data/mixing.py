"""Holding examples out for evaluation, and repeating the others by `train_weights`.

Checkpoints store a position in the result, so it must never change: a test pins it.
"""

import math

import numpy as np

from pipetune.general_util.errors import UserError
from pipetune.general_util.text import counted

from .packing import permutation

MAX_EXAMPLES = 10**9  # in an epoch, after weighting
# A weight above this is taken for a slip, such as a count of tokens, once the epoch would need minutes and gigabytes.
LARGE_WEIGHT, MAX_EXAMPLES_BY_LARGE_WEIGHT = 1000, 10**7


def held_out(origins: np.ndarray, digests: np.ndarray, fraction: float) -> np.ndarray:
    """A boolean mask of shape [examples], which is true for those that evaluation gets.

    `origins` are the examples' hashes before they were truncated or split, and `digests` their hashes afterwards.
    """
    return _without_shared(origins < np.uint64(int(fraction * 2**64)), digests)


def lowest_held_out(origins: np.ndarray, digests: np.ndarray, fraction: float) -> np.ndarray:
    """The same mask for a small set, of which `held_out` chose nothing by chance: its share of the lowest hashes."""
    distinct = np.unique(origins)
    count = min(math.floor(fraction * len(distinct) + 0.5), len(distinct) - 1)
    return _without_shared(origins < distinct[count], digests)


def _without_shared(chosen: np.ndarray, digests: np.ndarray) -> np.ndarray:
    # Texts that differ can have a piece in common, or be alike once truncated.
    chosen[chosen] = ~_among(digests[chosen], digests[~chosen])
    return chosen


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    others = np.sort(others)  # np.isin takes several times as long
    return np.searchsorted(others, values, side="right") > np.searchsorted(others, values)


def weighted(examples: np.ndarray, weight: float, seed: int, item: int) -> np.ndarray:
    """The example indices repeated `weight` times: whole passes, then a seeded sample for the fraction."""
    limit = MAX_EXAMPLES_BY_LARGE_WEIGHT if weight > LARGE_WEIGHT else MAX_EXAMPLES
    if weight * len(examples) > limit:
        raise UserError(
            f"train_weights: {weight:g} times {counted(len(examples), 'example')} is over {limit:,}. "
            "A weight says how often an epoch holds each example: lower it."
        )
    if not len(examples):
        return examples
    passes, rest = divmod(math.floor(weight * len(examples) + 0.5), len(examples))
    part = np.sort(permutation(len(examples), seed, f"weights/{item}")[:rest]) if rest else np.arange(0)
    return np.concatenate([np.tile(examples, passes), examples[part]])
