"""A job that trains nothing, for tests of the supervisor: its ranks start in a third of a trainer's time.

`python -m support.idle supervise OPTIONS key=value ...` starts it as `pipetune train` starts the trainer.
Each rank does what the first word of `exp_name` says, and the next word after each restart.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pipetune.general_util.errors import Stopped, UserError

SUPERVISED = __name__ == "__main__"  # otherwise the parent is the fork server, which stays


def work(config, world, console):
    folder = Path(config.output_dir)
    record = folder / f"starts-{world.rank}.jsonl"
    action = config.exp_name.split()[len(starts(folder, world.rank))]
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True) if action in ("wait", "hang", "die") else None
    if action != "die-early":
        world.begin()
    with record.open("a") as file:
        pids = [os.getpid()] + [os.getppid()] * SUPERVISED + ([child.pid] if child else [])
        facts = {"pids": pids, "born": [psutil.Process(pid).create_time() for pid in pids], "hosts": world.hosts}
        file.write(json.dumps(facts | {"config": config.model_dump(), "terminal": console.terminal.isatty()}) + "\n")
    world.channel.barrier()
    console.say(f"ready to {action}")
    if action.startswith("die") and world.rank == world.size - 1:
        os.kill(os.getpid(), 9)
    if action == "refuse":
        raise UserError("a mistake")
    while action != "finish":
        time.sleep(0.1)
        world.heartbeat()
        if any(requests := world.channel.gather(world.stop_request())) and action == "wait":
            raise Stopped(f"Stopped by {next(filter(None, requests))}.")


def starts(folder, rank=0):
    record = folder / f"starts-{rank}.jsonl"
    return [json.loads(line) for line in record.read_text().splitlines()] if record.exists() else []


def survivors(folder):
    """The ranks, their agents and their children that still run."""
    processes = []
    for record in folder.rglob("starts-*.jsonl"):
        for start in map(json.loads, record.read_text().splitlines()):
            for pid, born in zip(start["pids"], start["born"], strict=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process = psutil.Process(pid)
                    if process.create_time() == born and process.status() != psutil.STATUS_ZOMBIE:
                        processes.append(process)
    return processes


if __name__ == "__main__":
    if sys.argv[1:2] == ["supervise"]:
        from pipetune.commands import main as cli
        from pipetune.launch.supervisor import job as supervisor

        supervisor.launch.__defaults__ = ("support.idle", *supervisor.launch.__defaults__[1:])
        sys.exit(cli.main(["train", "model_name_or_path=unused", "train_file=unused", *sys.argv[2:]]))
    from pipetune.launch.rank.main import run_rank

    run_rank(work, sys.argv[1:])
