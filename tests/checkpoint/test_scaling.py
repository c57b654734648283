"""What a resume and a save cost does not grow with the hosts times the checkpoints, or with the steps."""

import hashlib
import json
import pickle
import uuid

import psutil
import pytest

from pipetune.checkpoint.format.lineage import History
from pipetune.checkpoint.format.manifest import FileEntry, Manifest
from pipetune.general_util.tracking.metrics_file import MetricsFile
from support import storing
from support.ranks import train

CHECKPOINTS, FILES = 40, 300


def take_inventory_and_count(config, world, console):
    from pipetune.checkpoint.manager import CheckpointManager
    from pipetune.general_util.distributed import Channel

    received, gather, receive = [], Channel.gather, Channel.receive

    def counted(method):
        def call(*arguments):
            result = method(*arguments)
            received.append(len(pickle.dumps(result)))
            return result

        return call

    Channel.gather, Channel.receive = counted(gather), counted(receive)
    with CheckpointManager(config, world, console) as manager:
        saved = next(manager.candidates())
        manager.begin(saved)
    assert saved.step == CHECKPOINTS and saved.source.stored.whole_on_disks
    assert [len(names) for names in saved.source.stored.on_disks.values()] == [1, 1, 1, FILES - 3]
    console.say(f"received {max(world.channel.gather(sum(received)))}")


def test_a_resume_sends_only_the_manifest_that_it_needs(tmp_path):
    disks, history = [tmp_path / name for name in "abcd"], History().continued(0, False, 0)
    names = ["state.json", *(f"random/rank-{number}.safetensors" for number in range(FILES - 1))]
    files = {
        name: FileEntry(2, hashlib.sha256(b"{}" if name == names[0] else name.encode()).hexdigest()) for name in names
    }
    for step in range(1, CHECKPOINTS + 1):
        manifest = Manifest("checkpoint", files, step, uuid.uuid4().hex, history=history).to_bytes()
        for number, disk in enumerate(disks):
            (folder := disk / f"checkpoint-{step}" / "random").mkdir(parents=True)
            (folder.parent / "manifest.json").write_bytes(manifest)
            for name in names[number : number + 1 if number < 3 else None] if step == CHECKPOINTS else ():
                (folder.parent / name).write_text("{}")
    output = train(work=take_inventory_and_count, **storing.on_disks(disks)).output
    assert int(output.split("received ")[1]) < 3 * len(manifest)  # all of them, from all disks, would be 160 times it


@pytest.mark.parametrize("steps", [1, 20_000])
def test_a_save_touches_only_the_end_of_the_metrics(steps, tmp_path):
    file = MetricsFile(tmp_path)
    rows = [{"step": step, "loss": 1.5, "note": "x" * 200} for step in range(1, steps + 1)]
    file.append(*rows, {"step": steps, "eval_loss": 2.0})
    before = psutil.Process().io_counters()
    file.amend(steps, {"save_seconds": 0.25})
    after = psutil.Process().io_counters()
    assert after.write_chars - before.write_chars < 5000 and after.read_chars - before.read_chars < 500_000
    found = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert found == [*rows[:-1], rows[-1] | {"save_seconds": 0.25}, {"step": steps, "eval_loss": 2.0}]
