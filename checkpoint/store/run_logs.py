"""training_config.yaml, metrics.jsonl and samples.jsonl, which rank 0 writes and which must outlive its host."""

import json
from pathlib import Path

from pipetune.checkpoint.format.file_names import TRAINING_CONFIG
from pipetune.checkpoint.format.safetensors_writer import writing
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import Channel
from pipetune.general_util.files import write_atomically
from pipetune.general_util.remote.retry import with_retries
from pipetune.general_util.tracking.metrics_file import METRICS, SAMPLES

from .disks import Disks, run_and_agree
from .s3_mirror import S3Mirror


def upload(folder: Path, mirror: S3Mirror) -> None:
    for name in (TRAINING_CONFIG, METRICS, SAMPLES):
        if content := _read(folder / name):
            # The last row may be half written.
            mirror.root.write(name, content[: content.rfind(b"\n") + 1] if name != TRAINING_CONFIG else content)


def keep_metrics(mirror: S3Mirror, step: int) -> None:
    """Copies S3's logs to superseded/ if they go beyond `step`, to which the run is going back on purpose."""
    for name in (METRICS, SAMPLES):
        if _last_step(content := mirror.root.read(name) or b"") > step:
            mirror.free_name(name).write(name, content)


def restore_metrics(
    step: int, first_host_saved_it: bool, mirror: S3Mirror | None, disks: Disks, channel: Channel, console: Console
) -> None:
    """Gives rank 0 the logs up to `step`, from S3 or from the host that used to be the first. Collective."""
    owners = sorted(set(disks.owners))
    reached = run_and_agree(channel, lambda: _last_step(_read(disks.folder / METRICS)), disks.is_owner)
    if reached[0] >= step and first_host_saved_it:
        return
    for name in (METRICS, SAMPLES):
        _restore(name, step, owners[reached.index(max(reached))], mirror, disks, channel, console)


def _restore(
    name: str, step: int, furthest: int, mirror: S3Mirror | None, disks: Disks, channel: Channel, console: Console
) -> None:
    path = disks.folder / name
    (from_disk,) = run_and_agree(channel, lambda: _read(path), disks.rank == furthest)

    def restore() -> None:
        from_s3 = with_retries(lambda: mirror.root.read(name), console.alert) if mirror else None
        content = max(from_s3 or b"", from_disk, key=lambda rows: min(_last_step(rows), step))
        if content:
            with writing(path):
                write_atomically(path, content)

    run_and_agree(channel, restore, disks.rank == 0)


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _last_step(content: bytes) -> int:
    for line in reversed(content.splitlines()):
        try:
            return int(json.loads(line)["step"])
        except (ValueError, TypeError, KeyError, OverflowError):
            continue
    return 0
