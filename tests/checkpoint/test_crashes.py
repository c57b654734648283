"""Whatever befalls the real trainer while it saves, the same command ends with the unbroken run's weights."""

import itertools
import os
import random
import re
import shutil
import signal
import sys
import threading
from functools import partial

import pytest

from support import ranks, storing, tiny
from support.stored import assert_same_bits, stored
from support.storing import contents, s3_contents, spoil, steps, whole_folders

DISK_EVENTS = {"fsync": 20, "os.rename": 6, "os.remove": 12}  # and how often a rank meets each in a save or two
S3_EVENTS = {"s3": 60, "subprocess.Popen": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2, attention_dropout=0.1)


@pytest.fixture
def settings(settings, model):
    return settings | dict(model_name_or_path=model, optimizer="adamw", learning_rate=0.01, global_batch_size=4)


def assert_ends_as_unbroken(result, settings, tmp_path, **layout):
    changes = dict(output_dir=tmp_path / "unbroken", save_steps=0, aws_output_bucket=None)
    unbroken = ranks.train(len(result.statuses), **settings | layout | changes)
    assert_same_bits(stored(result.output_dir / "final"), stored(unbroken.output_dir / "final"))
    losses = [[(row["step"], row["loss"]) for row in one.metrics] for one in (result, unbroken)]
    assert losses[0] == losses[1]


def resumed_step(result):
    found = re.search(r"Resuming from .*checkpoint-(\d+)", result.output)
    return found and int(found[1])


def die_at(rank, event, count):
    """SIGKILL at that event's `count`th time, counted from the rank's first save or download."""
    if os.environ["RANK"] != str(rank):
        return
    from botocore.client import BaseClient

    from pipetune.checkpoint.manager import CheckpointManager
    from pipetune.general_util.remote.s3 import S3Folder

    armed, counter = threading.Event(), itertools.count(1)

    def meet(name, arguments=None):
        if name == event and armed.is_set() and next(counter) == count:
            signal.raise_signal(signal.SIGKILL)

    def precede(owner, name, action):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **keywords: (action(), real(*arguments, **keywords))[1])

    precede(CheckpointManager, "save", armed.set)
    precede(S3Folder, "download", armed.set)
    precede(os, "fsync", partial(meet, "fsync"))
    precede(BaseClient, "_make_api_call", partial(meet, "s3"))
    sys.addaudithook(meet)


def run_until_a_rank_dies(generator, events, **settings):
    event = generator.choice(sorted(events))
    point = (0 if event == "s3" else generator.randrange(2), event, generator.randint(1, events[event]))
    with ranks.Job(prepare=partial(die_at, *point), **settings) as job:
        job.wait_until(lambda: not job.running or any(process.exitcode for process in job.processes))
        result = job.kill()
    assert result.statuses[point[0]] in (0, -signal.SIGKILL), f"{point}\n{result.output}\n{result.logs}"
    return result


def newest_announced(result):
    return max(map(int, re.findall(r"Saved .*checkpoint-(\d+)", result.output)), default=0)


@pytest.mark.slow
def test_sigkill_around_saves_on_one_disk(settings, tmp_path):
    generator, folder, kills, safe = random.Random(1), settings["output_dir"], 0, 0
    settings |= dict(num_stages=1, save_steps=1, save_total_limit=1)  # two replicas share the writing
    while kills < 10:
        blocking = generator.random() < 0.3
        result = run_until_a_rank_dies(
            generator, DISK_EVENTS, ranks=2, max_steps=safe + 3, save_blocking=blocking, **settings
        )
        kills += any(result.statuses)
        assert resumed_step(result) == (safe or None)
        whole = whole_folders(contents(folder))
        assert whole == {path.name for path in [*folder.glob("checkpoint-*"), *folder.glob("final")]}
        assert max(steps(whole), default=0) >= max(safe, newest_announced(result))
        safe = max(steps(whole), default=0)

    settings |= dict(max_steps=safe + 1)
    assert_ends_as_unbroken(ranks.train(2, **settings), settings, tmp_path)
    files = contents(folder)
    assert storing.top_names(files) == [f"checkpoint-{safe + 1}", "final", "metrics.jsonl", "training_config.yaml"]


@pytest.mark.slow
def test_sigkill_around_uploads_from_two_hosts_that_come_and_go(settings, s3, tmp_path):
    generator, disks, kills, safe, uploaded = random.Random(2), [tmp_path / "a", tmp_path / "b"], 0, 0, 0
    settings |= storing.on_disks(disks) | dict(save_steps=1, save_total_limit=1, aws_output_bucket=f"{s3.address}/run")
    while kills < 14:
        with_s5cmd = generator.random() < 0.5 and shutil.which("s5cmd")
        events = {"s3": S3_EVENTS["s3"]} if kills % 2 else DISK_EVENTS | (S3_EVENTS if with_s5cmd else {})
        env = {"PIPETUNE_S3_MOVER": "s5cmd" if with_s5cmd else "boto3"}
        result = run_until_a_rank_dies(generator, events, max_steps=safe + 2, env=env, **settings)
        kills += any(result.statuses)
        assert (resumed_step(result) or safe) >= safe

        s3.link.wait_idle()
        mirror = s3_contents(s3, "run")
        whole = whole_folders(mirror)
        assert whole == {name.split("/")[0] for name in mirror if re.fullmatch(r"[^/]+/manifest.json", name)}
        assert max(steps(whole), default=0) >= uploaded
        uploaded = max(steps(whole), default=0)
        assert max(steps(whole_folders(mirror, *map(contents, disks))), default=0) >= max(
            safe, newest_announced(result)
        )
        if kills % 3 == 0:
            shutil.rmtree(generator.choice(disks))
        safe = max(steps(whole_folders(mirror, *map(contents, disks))), default=0)

    settings |= dict(max_steps=safe + 2)
    result = ranks.train(**settings)
    del settings["ranks"]
    assert_ends_as_unbroken(result, settings, tmp_path)
    mirror = s3_contents(s3, "run")
    assert whole_folders(mirror) == {f"checkpoint-{safe + 2}", "final"}
    assert steps(storing.top_names(mirror)) == [safe + 2]


def test_a_full_disk_a_truncated_file_and_a_flipped_byte(settings, tmp_path):
    settings |= dict(save_steps=1, max_steps=6)
    folder = settings["output_dir"]
    full = partial(storing.fill_disk, (".checkpoint-4.", "optimizer/"))
    ranks.run(2, prepare=full, **settings).ended_with(1, "checkpoint-4 was not saved", "No space left on device")
    assert storing.steps_in(folder) == [1, 2, 3]

    truncated, flipped = max((folder / "checkpoint-3").glob("model-*")), min(folder.glob("checkpoint-2/optimizer/*"))
    spoil(truncated, "truncated")
    spoil(flipped, "flipped")
    result = ranks.run(2, **settings).ended_with(0, truncated, flipped)
    assert resumed_step(result) == 1
    assert_ends_as_unbroken(result, settings, tmp_path)


@pytest.mark.slow
def test_with_the_folder_deleted_the_same_command_resumes_from_s3(settings, s3, mover, tmp_path):
    settings |= dict(save_steps=2, max_steps=5, aws_output_bucket=f"{s3.address}/run")
    ranks.run(2, prepare=die_once_step_2_is_uploaded, **settings)
    assert steps(whole_folders(s3_contents(s3, "run"))) == [2]
    shutil.rmtree(settings["output_dir"])

    result = ranks.run(2, **settings).ended_with(0, f"Resuming from {s3.address}/run/checkpoint-2")
    assert_ends_as_unbroken(result, settings, tmp_path)
    mirror, local = s3_contents(s3, "run"), contents(result.output_dir)
    assert storing.top_names(mirror) == storing.top_names(local)
    assert all(content == local[name] for name, content in mirror.items() if name != ".writer")
    secret = s3.env["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in content for content in [result.output.encode(), *local.values()])


def die_once_step_2_is_uploaded():
    from pipetune.checkpoint.manager import CheckpointManager

    save = CheckpointManager.save

    def save_or_die(manager, step, *arguments, **keywords):
        if step > 2:
            manager.finish()
            signal.raise_signal(signal.SIGKILL)
        save(manager, step, *arguments, **keywords)

    CheckpointManager.save = save_or_die


def wait_before_the_first_save(gate):
    from pipetune.checkpoint.manager import CheckpointManager

    begin = CheckpointManager.begin

    def begin_and_wait(manager, saved):
        begin(manager, saved)
        storing.hold_at(0, gate, 0, manager, manager._world)

    CheckpointManager.begin = begin_and_wait


def test_an_outage_to_the_end_costs_only_a_rerun(settings, s3, tmp_path):
    gate, env = tmp_path / "gate", {"PIPETUNE_S3_PATIENCE": 0, "AWS_MAX_ATTEMPTS": 1}
    settings |= dict(save_steps=1, max_steps=3, save_total_limit=1, aws_output_bucket=f"{s3.address}/run")
    with ranks.Job(1, prepare=partial(wait_before_the_first_save, gate), env=env, **settings) as job:
        job.wait_until(storing.reached(gate))
        with s3.outage():
            gate.touch()
            job.wait().ended_with(1, "Not uploaded")
    final = contents(settings["output_dir"] / "final")
    assert storing.steps_in(settings["output_dir"]) == [1, 2, 3]

    ranks.run(1, **settings).ended_with(0, "has finished")
    assert whole_folders(s3_contents(s3, "run")) == {"checkpoint-3", "final"}
    assert s3_contents(s3, "run/final") == final
