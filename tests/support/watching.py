"""Readers of what the sinks have written, and faults for them."""

import json
import re
import signal
import threading
from pathlib import Path

import psutil
import torch

_BLOCK = 32768


def wandb_settings(tmp_path):
    """Environment variables that keep wandb out of the user's home."""
    return {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # LevelDB's log after a 7-byte header. A piece has: checksum (4), length (2), kind (1), content.
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, start, record = file.read_bytes(), 7, b""
        while start < len(content):
            if (room := -start % _BLOCK) < 7:
                start += room
            end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
            record += content[start + 7 : end]
            if content[start + 6] in (1, 4):  # a whole record, or its last piece
                yield Record.FromString(record)
                record = b""
            start = end


def wandb_rows(folder):
    """Without wandb's own keys. A table is given as its cells."""
    rows = []
    for record in wandb_records(folder):
        items = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        row = {key: value for key, value in items.items() if not key.startswith(("_", "samples"))}
        if path := items.get("samples/path") or items.get("samples", {}).get("path"):
            table = json.loads(next(folder.glob(f"wandb/offline-run-*/files/{path}")).read_text())
            row["samples"] = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
        rows += [row] if row else []
    return rows


def tensorboard_values(folder):
    """(step, value) pairs by tag, as TensorBoard's reader has them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    reader = EventAccumulator(str(folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


class Ballast:
    """One rank takes 256 MiB after step 1. Each notes its stage and the peak that Linux has seen."""

    def __init__(self, rank, folder):
        self.rank, self.folder = rank, Path(folder)

    def on_step(self, event):
        if (event.step, event.rank) == (1, self.rank):
            self.ballast = torch.ones(2**26)
        kibibytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        (self.folder / f"peak-{event.rank}.json").write_text(json.dumps([event.engine.stage_id, kibibytes / 2**20]))


class BreakSinks:
    """After step 1, wandb's helper process freezes and TensorBoard's disk is full."""

    def on_step(self, event):
        from tensorboard.summary.writer.record_writer import RecordWriter

        from pipetune.general_util.tracking import sink as sinks

        if event.step != 1:
            return
        threads = {thread.name: thread for thread in threading.enumerate()}
        for name in ("wandb", "TensorBoard"):
            sink = threads[name]._target.__self__
            assert isinstance(sink, sinks.Sink) and sink._tried_to_open.wait(120)
        threads["wandb"]._target.__self__._patience = 0.5
        (helper,) = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
        helper.send_signal(signal.SIGSTOP)
        Path(event.config.output_dir, "helper").write_text(str(helper.pid))
        RecordWriter.write = lambda self, data: Path("/dev/full").write_bytes(data)
