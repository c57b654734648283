"""The manifest, the tensor files, lineage and the rule of retention, each against a plain model of it."""

import hashlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from pipetune.checkpoint.format.lineage import Branch, History, newest
from pipetune.checkpoint.format.manifest import Damaged, FileEntry, Manifest
from pipetune.checkpoint.format.safetensors_writer import write_file
from pipetune.checkpoint.save.retention import Ledger
from pipetune.general_util.errors import UserError
from support.storing import later_version

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"])

MANIFEST = Manifest(
    "checkpoint",
    {"a/é": FileEntry(3, "ab" * 32)},
    12,
    "0f" * 16,
    4,
    History((Branch("1e" * 16, 0, 1700000000000, False),)),
)


def test_safetensors_reads_what_was_written(tmp_path):
    flat = torch.arange(24.0)
    tensors = {
        "view": flat[5:11].view(2, 3),
        "overlapping": flat[4:8],
        "transposed": flat.view(4, 6).T,
        "one of many": flat[::30],
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "trained": torch.ones(2, requires_grad=True),
        **{str(dtype): flat[:3].to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.uint8, torch.bool)},
    }
    entry = write_file(tmp_path / "file", tensors)
    data, loaded = (tmp_path / "file").read_bytes(), load_file(tmp_path / "file")
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert entry == FileEntry(len(data), hashlib.sha256(data).hexdigest())


def test_the_manifest_is_as_the_format_page_says():
    fields = json.loads(MANIFEST.to_bytes())
    checksum = fields.pop("sha256")
    assert fields == {
        "format": "pipetune",
        "version": 1,
        "kind": "checkpoint",
        "step": 12,
        "id": "0f" * 16,
        "best_step": 4,
        "history": [{"id": "1e" * 16, "from_step": 0, "started": 1700000000000, "chosen": False}],
        "files": {"a/é": {"size": 3, "sha256": "ab" * 32}},
    }
    assert checksum == hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def test_no_flipped_bit_and_no_cut_changes_a_manifest_unnoticed():
    data = MANIFEST.to_bytes()
    spoilt = [data[:end] for end in range(len(data))]
    spoilt += [data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for at in range(len(data)) for bit in range(8)]
    for one in spoilt:
        try:
            assert Manifest.parse(one, "here") == MANIFEST
        except Damaged:
            continue


def test_a_manifest_of_a_later_version_asks_for_an_upgrade():
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        Manifest.parse(later_version(MANIFEST.to_bytes()), "here")


@pytest.mark.parametrize("name", ["../out", "/etc/out", "a/../../out", "a//b", "", ".", "a\0b"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(name):
    with pytest.raises(Damaged, match="points outside"):
        Manifest.parse(Manifest("checkpoint", {name: FileEntry(0, "")}).to_bytes(), "here")


@seeded
@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 4)), min_size=1, max_size=8))
def test_a_history_includes_exactly_the_ancestors_of_the_last_save(starts):
    saves = [(History(), 0, None)]  # history, step, and the index of the save before it
    histories = []
    for pick, count in starts:
        tip = pick % len(saves)
        history = saves[tip][0].continued(saves[tip][1], True, after=newest(histories).started)
        histories.append(history)
        for _ in range(count):
            saves.append((history, saves[tip][1] + 1, tip))
            tip = len(saves) - 1
    ancestors = set()
    while tip:
        ancestors.add(tip)
        tip = saves[tip][2]
    assert newest(reversed(histories)) == history
    assert {index for index, (writer, step, _) in enumerate(saves) if history.includes(writer, step)} == ancestors


@seeded
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=10), st.integers(1, 3), st.booleans())
def test_retention_never_takes_what_a_resume_could_need(saves, limit, mirrored):
    ledger, best, safe = Ledger(limit, mirrored), None, {}
    for step, (uploaded, is_best) in enumerate(saves, 1):
        best = step if is_best else best
        ledger.add(str(step), Manifest("checkpoint", {}, step, best_step=best), uploaded)
        if uploaded or not mirrored:
            safe[step] = is_best
    removed = {one.step for one in ledger.surplus()}
    best_that_is_safe = max((step for step, was_best in safe.items() if was_best), default=None)
    needed = {best_that_is_safe, *sorted(safe)[-limit:]}
    assert removed == safe.keys() - needed
