"""The prefix tree, against the set of all starts of the unshared sequences."""

import random

import numpy as np
import pytest

from pipetune.data.prefixes import WORTHWHILE, PrefixTree


@pytest.mark.parametrize("seed", range(4))
def test_each_distinct_start_is_one_token_and_each_path_spells_its_sequence(seed):
    draw = random.Random(seed)
    for _ in range(200):
        alphabet = draw.choice([[7], [1, 256], [1, 256, 257, 65536]])  # Their bytes sort otherwise than they do.
        sequences = [draw.choices(alphabet, k=draw.randint(1, 9)) for _ in range(draw.randint(1, 7))]
        starts = [tuple(each[:end]) for each in sequences for end in range(1, len(each) + 1)]
        tree = PrefixTree.of(list(map(np.array, sequences)))
        if len(set(starts)) >= (1 - WORTHWHILE) * len(starts):
            assert not tree.branches and tree.work == (len(starts), sum(len(each) ** 2 for each in sequences))
            continue
        distinct = [starts[place] for place in tree.firsts()]
        assert sorted(distinct) == sorted(set(starts))
        assert [distinct[place] for path in tree.paths for place in path] == starts
        assert tree.work == (len(distinct), sum(2 * len(start) - 1 for start in distinct))
        branches = [tree.paths[sequence][common:] for sequence, common in tree.growing]
        assert np.concatenate(branches).tolist() == list(range(len(distinct)))
