"""Where a run's figures go: metrics.jsonl and wandb."""

import contextlib
import json
import math
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import psutil

from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.errors import UserError
from pipetune.general_util.files import write_atomically

from .sink import SAMPLE_FIELDS, Sample, Sink

Row = dict[str, Any]

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
TIMELINE = "logs/timeline.json"
MEMORY_PREFIX = "memory_gib_stage_"
AMENDED_BYTES = 2**18  # holds a step's rows even with hundreds of stages
USES_OF_TIME = ("compute", "waiting", "optimizer")


def memory_key(stage: int) -> str:
    return f"{MEMORY_PREFIX}{stage}"


def share_key(use: str, stage: int) -> str:
    return f"{use}_share_stage_{stage}"


class MetricsFile:
    """JSON Lines whose rows each have a step."""

    def __init__(self, folder: Path, name: str = METRICS) -> None:
        self.name = name
        self._path = folder / name
        self._superseded = folder / "logs" / f"superseded-{name}"

    def exists(self) -> bool:
        return self._path.exists()

    def keep_only(self, holds: Callable[[Row], bool]) -> None:
        """Move the other rows, and any line that a crash has torn, to the logs."""
        kept: list[bytes] = []
        dropped: list[bytes] = []
        for line in self._lines():
            row = parse_row(line)
            (kept if row and holds(row) else dropped).append(line + b"\n")
        if dropped:
            self._superseded.parent.mkdir(exist_ok=True)
            with self._superseded.open("ab") as file:
                file.writelines(dropped)
        write_atomically(self._path, b"".join(kept))

    def rows(self) -> list[Row]:
        return [row for row in map(parse_row, self._lines()) if row]

    def append(self, *rows: Row) -> None:
        with self._path.open("ab") as file:
            file.write(b"".join(_encode(row) + b"\n" for row in rows))

    def amend(self, step: int, changes: Row) -> None:
        """Add to a step's training row. That is among the last few, so only the end of the file is read and written."""
        if not self._path.exists():
            return
        with self._path.open("r+b") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - AMENDED_BYTES))
            lines = file.read().splitlines(keepends=True)
            for number in reversed(range(1 if start else 0, len(lines))):  # the first may be a part of a line
                row = parse_row(lines[number])
                if row and row["step"] == step and "loss" in row:
                    file.seek(start + sum(map(len, lines[:number])))
                    file.write(b"".join([_encode(row | changes), b"\n", *lines[number + 1 :]]))
                    file.truncate()
                    return

    def _lines(self) -> list[bytes]:
        return self._path.read_bytes().splitlines() if self._path.exists() else []


class WandbRun(Sink):
    def __init__(self, config: Config, run_id: str, folder: Path, console: Console) -> None:
        """Waits a little for wandb to start, so that a mistake such as a missing key is an error."""
        import wandb  # slow, and most runs do without

        self._config, self._run_id, self._folder = config, run_id, folder
        super().__init__("wandb", console, config.stall_seconds)
        if not self._tried_to_open.wait(self._patience / 2):
            console.alert("wandb has not started yet. Training goes on, and its rows wait.")
        elif isinstance(error := self._open_error, wandb.errors.UsageError):
            raise UserError(
                f"wandb.project={config.wandb.project}: {error}\nSet WANDB_API_KEY, or WANDB_MODE=offline."
            ) from error

    def finish(self, exit_status: int) -> None:
        super().finish(exit_status)
        if self._thread.is_alive():  # Python would wait for wandb's helper process at exit
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if child.name() == "wandb-core":
                        child.kill()

    def _open(self) -> None:
        import wandb

        try:
            self._run = self._start()
        except (wandb.errors.CommError, TimeoutError) as error:
            wandb.teardown()  # or the run's id stays in use
            self._run = self._start(mode="offline")
            self._console.alert(
                f"wandb cannot use its server, and logs offline: {error}\n"
                f"Send the rows later with: wandb sync {shlex.quote(str(Path(self._run.dir).parent))}"
            )
        # wandb drops rows whose own step goes backwards, as it does after a resume.
        self._run.define_metric("*", step_metric="step")
        if self._run.url:
            self._console.say(f"wandb: {self._run.url}")

    def _start(self, mode: Literal["offline"] | None = None) -> Any:
        import wandb

        config = self._config
        return wandb.init(
            project=config.wandb.project,
            id=self._run_id,
            resume="allow",
            name=config.exp_name,
            notes=config.exp_notes,
            config=config.model_dump(),
            dir=self._folder,
            mode=mode,
            settings=wandb.Settings(console="off", finish_timeout=self._patience * 0.8),
        )

    def _log(self, row: Row) -> None:
        self._run.log(row)

    def _samples(self, step: int, samples: Sequence[Sample]) -> None:
        import wandb

        cells = [[sample[field] for field in SAMPLE_FIELDS] for sample in samples]
        self._run.log({"step": step, "samples": wandb.Table(columns=list(SAMPLE_FIELDS), data=cells)})

    def _close(self, exit_status: int) -> None:
        import wandb

        try:
            self._run.finish(exit_code=exit_status)
        finally:
            wandb.teardown()


def _encode(row: Row) -> bytes:
    """JSON has no NaN or infinity, so those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(finite).encode()


def parse_row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
