"""Where a run's figures go: metrics.jsonl and wandb."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .config import Config
from .console import Console
from .errors import PipetuneError, UserError
from .files import write_atomically

Row = dict[str, Any]


def memory_key(stage: int) -> str:
    return f"memory_gib_stage_{stage}"


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        self._superseded = folder / "logs" / "superseded-metrics.jsonl"

    def keep_only(self, holds: Callable[[Row], bool]) -> None:
        """Move the other rows, and any line that a crash has torn, to the logs."""
        kept: list[bytes] = []
        dropped: list[bytes] = []
        for line in self._lines():
            row = _parse(line)
            (kept if row and holds(row) else dropped).append(line + b"\n")
        if dropped:
            self._superseded.parent.mkdir(exist_ok=True)
            with self._superseded.open("ab") as file:
                file.writelines(dropped)
        write_atomically(self._path, b"".join(kept))

    def append(self, row: Row) -> None:
        with self._path.open("ab") as file:
            file.write(_encode(row) + b"\n")

    def amend(self, step: int, changes: Row) -> None:
        """Add to a step's training row."""
        lines = self._lines()
        for number in reversed(range(len(lines))):
            row = _parse(lines[number])
            if row and row["step"] == step and "loss" in row:
                lines[number] = _encode(row | changes)
                write_atomically(self._path, b"\n".join(lines) + b"\n")
                return

    def _lines(self) -> list[bytes]:
        return self._path.read_bytes().splitlines() if self._path.exists() else []


class WandbRun:
    def __init__(self, config: Config, run_id: str, folder: Path, console: Console) -> None:
        import wandb  # slow, and most runs do without

        self._console = console
        self._failed = False
        try:
            self._run = wandb.init(
                project=config.wandb.project,
                id=run_id,
                resume="allow",
                name=config.exp_name,
                notes=config.exp_notes,
                config=config.model_dump(),
                dir=folder,
                settings=wandb.Settings(console="off"),
            )
        except wandb.errors.UsageError as error:
            raise UserError(
                f"wandb.project={config.wandb.project}: {error}\nSet WANDB_API_KEY, or WANDB_MODE=offline."
            ) from error
        except wandb.errors.Error as error:
            raise PipetuneError(f"wandb cannot start: {error}\nWANDB_MODE=offline logs without it.") from error
        # wandb drops rows whose own step goes backwards, as it does after a resume.
        self._run.define_metric("*", step_metric="step")
        if self._run.url:
            console.say(f"wandb: {self._run.url}")

    def log(self, row: Row) -> None:
        self._guarded(lambda: self._run.log(row))

    def finish(self, exit_status: int) -> None:
        import wandb

        self._guarded(lambda: self._run.finish(exit_code=exit_status))
        self._guarded(wandb.teardown)

    def _guarded(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:  # no fault of a chart is worth a run
            if not self._failed:
                self._console.alert(f"wandb failed, and may miss rows that metrics.jsonl has: {error}")
            self._failed = True


def _encode(row: Row) -> bytes:
    """JSON has no NaN or infinity, so those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
    }
    return json.dumps(finite).encode()


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
