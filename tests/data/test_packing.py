"""Rows, their order, and their way to the replicas."""

import hashlib
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetune.data import packing
from pipetune.data.batches.dummy import DummyLoader
from pipetune.data.batches.loader import MicroBatch, Position, Share, StepLoader
from pipetune.data.dataset import open_dataset
from pipetune.data.packing import Packing
from pipetune.general_util.config.loading import config_from
from support import tiny
from support.rows import open_rows

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])
CASES = st.integers(2, 60).flatmap(
    lambda capacity: st.tuples(st.lists(st.integers(2, capacity), min_size=1, max_size=60), st.just(capacity))
)


def rows_of(lengths, capacity, epoch=0, pack=True, seed=1):
    return list(Packing(np.array(lengths), capacity, pack=pack, seed=seed).rows(epoch))


@quick
@given(CASES, st.booleans(), st.none() | st.integers(0, 99))
def test_every_example_is_in_one_row_that_has_room_for_it(case, pack, seed):
    lengths, capacity = case
    epochs = [rows_of(lengths, capacity, epoch, pack, seed) for epoch in (0, 3)]
    assert len(epochs[0]) == len(epochs[1])
    for rows in epochs:
        assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
        sizes = sorted(sum(lengths[index] for index in row) for row in rows)
        assert 0 < sizes[0] <= sizes[-1] <= capacity
        if not pack:
            assert len(rows) == len(lengths)
        elif len(rows) > 1:
            assert sizes[0] + sizes[1] > capacity, "two rows would fit in one"


@pytest.mark.parametrize("draw", [lambda r: r.lognormvariate(5.3, 0.3), lambda r: r.lognormvariate(5.5, 1.0)])
def test_rows_are_as_full_as_best_fit_decreasing_makes_them(draw):
    generator = random.Random(0)
    lengths = [min(2048, max(2, int(draw(generator)))) for _ in range(2000)]
    spaces = []
    for length in sorted(lengths, reverse=True):
        fitting = [space for space in spaces if space >= length]
        if fitting:
            spaces.remove(min(fitting))
        spaces.append(min(fitting, default=2048) - length)
    rows = len(rows_of(lengths, 2048))
    assert rows <= len(spaces) + 1
    assert sum(lengths) / (2048 * rows) >= 0.98


def test_the_order_that_checkpoints_rely_on_never_changes():
    lengths = [5, 3, 8, 2, 7, 3, 4, 6, 2, 5, 9, 3]
    assert rows_of(lengths, 12, epoch=0, seed=42) == [[1, 10], [5, 7, 11], [0, 4], [2, 6], [3, 8, 9]]
    assert rows_of(lengths, 12, epoch=1, seed=42) == [[3, 8, 9], [5, 10], [1, 7, 11], [0, 4], [2, 6]]
    assert rows_of(lengths[:5], 12, pack=False, seed=42) == [[1], [0], [2], [4], [3]]


@pytest.mark.parametrize(
    ("capacity", "seed", "expected"),
    [(200, 42, "eb2ae3007a31"), (2048, 42, "e3661d7ede0b"), (2048, None, "b11dc41aaf52"), (100000, 7, "163e68aee5d2")],
)
def test_the_order_of_many_examples_never_changes_either(capacity, seed, expected):
    lengths = [2 + number**3 % (capacity - 1) for number in range(5000)]
    assert hashlib.sha256(str(rows_of(lengths, capacity, 1, seed=seed)).encode()).hexdigest()[:12] == expected


@quick
@given(CASES, st.integers(0, 99))
def test_every_epoch_has_rows_of_the_same_lengths(case, seed):
    lengths, capacity = case
    epochs = [rows_of(lengths, capacity, epoch, seed=seed) for epoch in (0, 1)]
    first, second = (sorted(sorted(lengths[index] for index in row) for row in rows) for rows in epochs)
    assert first == second


def test_equal_random_keys_keep_their_order(monkeypatch):
    keys = np.arange(999, dtype="<u8") % 3
    stream = SimpleNamespace(digest=lambda size: keys.tobytes())
    monkeypatch.setattr(packing, "hashlib", SimpleNamespace(shake_128=lambda text: stream))
    assert packing.permutation(999, 0, "").tolist() == sorted(range(999), key=lambda index: index % 3)


def test_a_cached_packing_gives_the_same_rows_and_is_used_for_nothing_else(tmp_path, monkeypatch):
    lengths = [2 + number**3 % 29 for number in range(200)]
    cases = [(lengths, 40, 1), (lengths, 41, 1), (lengths, 40, 2), (lengths, 40, None), (lengths[::-1], 40, 1)]
    expected = [rows_of(lengths, capacity, seed=seed) for lengths, capacity, seed in cases]
    pack, packed = packing._pack_lengths, []
    monkeypatch.setattr(packing, "_pack_lengths", lambda *arguments: packed.append(1) or pack(*arguments))
    monkeypatch.setattr(packing, "MIN_CACHED_EXAMPLES", 200)

    def packings_made(folder=tmp_path):
        packed.clear()
        for (lengths, capacity, seed), rows in zip(cases, expected, strict=True):
            assert list(Packing(np.array(lengths), capacity, pack=True, seed=seed, folder=folder).rows(0)) == rows
        return len(packed)

    assert (packings_made(), packings_made()) == (5, 0)
    emptied, cut, flipped, *_ = tmp_path.iterdir()
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-30])
    content = bytearray(flipped.read_bytes())
    content[400] ^= 1
    flipped.write_bytes(content)
    assert (packings_made(), packings_made()) == (3, 0)
    assert packings_made(folder=emptied / "cannot be made") == 5


def test_other_cached_arrays_need_a_new_version(tmp_path, monkeypatch):
    lengths = np.array([2 + number**3 % 199 for number in range(packing.MIN_CACHED_EXAMPLES)])
    Packing(lengths, 200, pack=True, seed=42, folder=tmp_path)
    [path] = tmp_path.iterdir()
    with np.load(path) as arrays:
        digest = hashlib.sha256(str({name: arrays[name].tolist() for name in arrays}).encode()).hexdigest()[:12]
    assert digest == {1: "3833a578638c"}[packing.PACKING_VERSION]
    monkeypatch.setattr(packing, "PACKING_VERSION", 0)
    Packing(lengths, 200, pack=True, seed=42, folder=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_the_seed_and_the_epoch_alone_decide_the_order(tmp_path):
    rows = tiny.token_examples(60)
    walked = open_rows(tmp_path, rows, max_seq_length=32)
    epochs = [list(walked.rows(epoch)) for epoch in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    assert list(open_rows(tmp_path, rows, max_seq_length=32, num_stages=4).rows(2)) == epochs[2]
    assert list(open_rows(tmp_path, rows, max_seq_length=32, seed=7).rows(0)) != epochs[0]


def test_no_shuffle_and_evaluation_keep_the_files_order(tmp_path):
    in_order = [[index] for index in range(9)]
    assert list(open_rows(tmp_path, tiny.token_examples(9), packing=False, shuffle=False).rows(1)) == in_order
    config = config_from(eval_file=tmp_path / "rows.jsonl", cache_dir=tmp_path, packing=False)
    assert list(open_dataset("eval_file", config, None, tiny.VOCAB_SIZE).rows(1)) == in_order


def test_a_micro_batch_shifts_labels_within_each_example():
    batch = MicroBatch.of(
        [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [8, 9], "labels": [8, 9]}]
    )
    assert batch.input_ids.tolist() == [5, 6, 7, 8, 9]
    assert batch.positions.tolist() == [0, 1, 2, 0, 1]
    assert batch.labels.tolist() == [-100, 7, -100, 9, -100]
    assert (batch.tokens, batch.supervised) == (5, 2)


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Each example starts with its own number."""
    rows = [{"input_ids": [index] + [200] * (1 + index % 7)} for index in range(50)]
    return open_rows(tmp_path_factory.mktemp("numbered"), rows, max_seq_length=12)


@settings(quick, max_examples=60)
@given(st.integers(1, 25), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2))
def test_replicas_divide_the_same_steps_whatever_the_layout(numbered, global_batch_size, replicas, rows_at_once, spare):
    count = -(-global_batch_size // (replicas * rows_at_once)) + spare
    loaders = [
        StepLoader(numbered, Share(global_batch_size, rows_at_once, count, replica, replicas))
        for replica in range(replicas)
    ]
    position, rows, supervised = Position(epoch=1), list(numbered.rows(1)), 0
    for start in range(0, len(rows), global_batch_size):
        shares = [loader.step(position) for loader in loaders]
        assert [len(share) for share in shares] == [count] * replicas
        batches = [batch for share in shares for batch in share]
        seen = [number for b in batches if b.tokens for number in b.input_ids[b.positions == 0].tolist()]
        assert sorted(seen) == sorted(index for row in rows[start : start + global_batch_size] for index in row)
        assert all(batch.tokens <= 12 * rows_at_once for batch in batches)
        supervised += sum(int((batch.labels != -100).sum()) for batch in batches)
        position = position.after_step(len(rows), global_batch_size)
    assert position == Position(epoch=2)
    assert supervised == numbered.summary.supervised_tokens == sum(1 + index % 7 for index in range(50))


def test_a_middle_stage_gets_as_many_micro_batches_with_no_weight():
    batches = DummyLoader(Share(8, 1, 4, 0, 2)).step(Position())
    assert [(batch.tokens, batch.supervised, set(batch.labels.tolist())) for batch in batches] == [(0, 0, {-100})] * 4
