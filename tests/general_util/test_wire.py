"""Messages among the ranks. pickle, which they must not need, says what should arrive."""

import pickle
import sys
from collections import Counter, OrderedDict
from dataclasses import dataclass
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetune.checkpoint.format.lineage import Branch, History
from pipetune.checkpoint.format.manifest import Damaged, FileEntry, Manifest
from pipetune.checkpoint.store.inventory import FolderCopy
from pipetune.checkpoint.store.shared_inventory import _Summary
from pipetune.general_util import wire
from pipetune.general_util.config.overrides import UnknownKey
from pipetune.general_util.errors import PipetuneError
from support import ranks

HISTORY = History((Branch("a", 0, 1, False), Branch("b", 4, 2, True)))
MANIFEST = Manifest("checkpoint", {"a": FileEntry(1, "ab"), "b": FileEntry(2, "cd")}, 4, history=HISTORY)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
KEYS = SCALARS | st.tuples(SCALARS, SCALARS)
PLAIN = st.recursive(SCALARS, lambda each: st.lists(each) | st.lists(each).map(tuple) | st.dictionaries(KEYS, each))


def sent(value):
    return wire.decode(wire.encode(value))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(PLAIN)
def test_plain_data_arrives_with_its_types(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [{1, 2}, frozenset({(1, "a")}), Counter("aab"), range(1, 9, 2), Path("a/\udcff"), 2**64, -(2**300)],
        [np.float32(0.1), np.float64(0.1), np.int64(-1), np.bool_(True), torch.bfloat16, torch.device("cuda:1")],
        [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.zeros((0, 2)), np.array(3)],
        [torch.arange(6.0).bfloat16().view(2, 3).T, torch.tensor(True), torch.zeros(2, 0), torch.arange(4)[::4]],
        {HISTORY: _Summary(FolderCopy("final", "run", 0, MANIFEST, frozenset("a")), 2, 1 << 99)},
        ([], Damaged("a file is missing")),
    ],
)
def test_a_value_arrives_as_its_pickle_does(value):
    assert repr(sent(value)) == repr(pickle.loads(pickle.dumps(value)))


def test_an_error_needs_no_constructor_and_an_array_can_be_written():
    error, array = sent((UnknownKey("sead"), np.zeros(2)))
    assert type(error) is UnknownKey and str(error) == str(UnknownKey("sead")) and array.flags.writeable


def test_a_mapping_arrives_as_a_dict():
    assert repr(sent(OrderedDict(b=1, a=(2,)))) == "{'b': 1, 'a': (2,)}"


def test_an_object_is_sent_once():
    first, second = sent([HISTORY, HISTORY])
    assert first == HISTORY and first is second
    assert len(wire.encode([HISTORY] * 100)) < len(wire.encode(HISTORY)) + 600


@dataclass
class Foreign:
    number: int


@pytest.mark.parametrize("value", [Foreign(1), Foreign, print, np.array([None])])
def test_the_sender_hears_of_a_type_that_cannot_travel(value):
    with pytest.raises(TypeError, match="cannot hold"):
        wire.encode([value])


@pytest.mark.parametrize(
    "module, name",
    [
        ("builtins", "dict"),
        (__name__, "Foreign"),
        ("pipetune.general_util.wire", "encode"),
        ("pipetune.general_util.wire", "Path"),
        ("pipetune.general_util.console", "Console"),
        ("this", "s"),
    ],
)
def test_a_message_can_name_only_our_classes_of_data_and_imports_nothing(module, name):
    tag, _, named, *_ = msgpack.unpackb(wire.encode(HISTORY))
    with pytest.raises(PipetuneError, match="not among pipetune's classes"):
        wire.decode(msgpack.packb([tag, 0, [*named[:2], module, name]]))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "message", [pickle.dumps([1]), wire.encode(MANIFEST)[:-1], wire.encode(np.zeros(1)).replace(b"<f8", b"|O8")]
)
def test_a_damaged_message_is_an_error(message):
    with pytest.raises(PipetuneError, match="cannot be read"):
        wire.decode(message)


def gather_all_sizes(config, world, console):
    for size in (0, *range(1005, 1020), 10**6):
        values = [bytes([rank]) * (size if rank == 1 else rank) for rank in range(world.size)]
        assert world.channel.gather(values[world.rank]) == values
    console.say("all arrived")


def test_ranks_gather_values_of_any_sizes(tmp_path):
    assert ranks.train(3, gather_all_sizes, output_dir=tmp_path).output == "all arrived\n"


def forbid_unpickling():
    def refuse(*arguments, **options):
        raise AssertionError("A rank has unpickled something.")

    pickle.loads = torch.distributed.distributed_c10d._unpickler = refuse


@pytest.mark.quick_cases("pipeline")
@pytest.mark.parametrize(
    "layout", [{"num_stages": 2}, {"zero_stage": 3}, {"tensor_parallel": 2}], ids=["pipeline", "zero", "tensor"]
)
def test_neither_we_nor_deepspeed_unpickle_in_a_run_or_its_resume(layout, settings):
    run = settings | layout | {"eval_file": settings["train_file"], "prepare": forbid_unpickling}
    ranks.train(2, **run, max_steps=1)
    assert "checkpoint-1" in ranks.train(2, **run, max_steps=2).output
