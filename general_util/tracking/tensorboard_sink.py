"""TensorBoard's event files."""

import importlib.util
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.errors import UserError

from .metrics_file import Row
from .sink import SAMPLE_FIELDS, Sample, Sink

MOST_EARLIER_STEPS = 5000  # TensorBoard itself shows 1000 points of a curve


def check_tensorboard_is_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise UserError("tensorboard=true needs TensorBoard. Install it with: pip install 'pipetune[tensorboard]'")


class TensorBoardLog(Sink):
    """`earlier` are the rows that the run goes on from. Whatever the folder shows after them is withdrawn."""

    def __init__(self, config: Config, folder: Path, earlier: list[Row], console: Console) -> None:
        self._folder, self._earlier, self._logging_steps = folder / "tensorboard", earlier, config.logging_steps
        super().__init__("TensorBoard", console, config.stall_seconds)

    def _open(self) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        earlier, self._earlier = self._earlier, []
        is_new = not any(self._folder.glob("*tfevents*"))  # as on a fresh host, after a resume from S3
        self._writer = EventFileWriter(str(self._folder))
        last = max((row["step"] for row in earlier), default=-1)
        # Readers drop the events from this step on that came before. Some ignore the first mark, so each start has one.
        self._write(0 if is_new else last + 1, session_log=SessionLog(status=SessionLog.START))
        if is_new:
            interval = self._logging_steps * (last // self._logging_steps // MOST_EARLIER_STEPS + 1)
            for row in earlier:
                if "loss" not in row or row["step"] % interval == 0:
                    self._log(row)

    def _log(self, row: Row) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        figures = {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}
        values = [Summary.Value(tag=key, simple_value=float(value)) for key, value in figures.items()]
        self._write(row["step"], summary=Summary(value=values))

    def _samples(self, step: int, samples: Sequence[Sample]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._write(step, summary=text_pb("samples", "\n\n---\n\n".join(map(_as_markdown, samples))))

    def _close(self, exit_status: int) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _as_markdown(sample: Sample) -> str:
    """Users' text goes into code blocks, where Markdown and HTML have no effect."""
    blocks = [
        f"**{field}**\n\n    " + re.sub(r"\r\n?|\n", "\n    ", sample[field])
        for field in SAMPLE_FIELDS
        if sample[field] or field != "set"
    ]
    return "\n\n".join(blocks)
