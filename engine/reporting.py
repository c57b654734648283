"""Rank 0's account of a run: the config, metrics.jsonl, wandb and the progress bar. Other ranks report nothing."""

import json
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Self

from ..checkpoint.tensor_file import writing
from ..general_util.config import Config
from ..general_util.config_loading import config_as_yaml
from ..general_util.console import Console
from ..general_util.errors import Stopped
from ..general_util.files import write_atomically
from ..general_util.metrics import MetricsFile, Row, WandbRun
from .planning import Plan
from .progress import ProgressDisplay


class Reporter:
    def __init__(self, config: Config, plan: Plan, folder: Path, console: Console) -> None:
        """wandb starts here, before the weights load, so that a missing key shows early."""
        self._config, self._plan, self._folder, self._console = config, plan, folder, console
        self._active = console.rank == 0
        self._file = MetricsFile(folder)
        self._file_failed = False
        self._display: ProgressDisplay | None = None
        self._wandb = None
        if self._active and config.wandb.project:
            self._wandb = WandbRun(config, plan.state.run_id, folder, console)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.end_progress()
        if self._wandb:
            self._wandb.finish(0 if error is None or isinstance(error, Stopped) else 1)

    def begin(self) -> None:
        if not self._active:
            return
        state, saved = self._plan.state, self._plan.saved

        def holds(row: Row) -> bool:
            last = state.evaluated_step if "eval_loss" in row else state.step
            return saved is not None and saved.own and row["step"] <= last

        with writing(self._folder):
            write_atomically(self._folder / "training_config.yaml", config_as_yaml(self._config).encode())
            self._file.keep_only(holds)
        self._display = ProgressDisplay(self._console, state.step, self._plan.rates.total_steps)

    def step(self, row: Row) -> None:
        if not self._display:
            return
        self._write(lambda: self._file.append(row))
        logged = row["step"] % self._config.logging_steps == 0 or row["step"] == self._plan.rates.total_steps
        self._display.show(row, as_line=logged)
        if self._wandb and logged:
            self._wandb.log(row)

    def evaluation(self, row: Row) -> None:
        if not self._active:
            return
        self._write(lambda: self._file.append(row))
        self.say(f"step {row['step']}: eval_loss {row['eval_loss']:.4f}")
        if self._wandb:
            self._wandb.log(row)

    def samples(self, step: int, samples: list[dict[str, str]]) -> None:
        """Each has set, prompt, reference and answer."""
        if self._active:
            with (self._folder / "samples.jsonl").open("a") as file:
                file.writelines(json.dumps({"step": step, **sample}) + "\n" for sample in samples)

    def save_pause(self, step: int, seconds: float) -> None:
        if self._active:
            self._write(lambda: self._file.amend(step, {"save_seconds": seconds}))

    def say(self, text: str) -> None:
        self._console.say(text)
        if self._display:
            self._display.redraw()

    def end_progress(self) -> None:
        if self._display:
            self._display.close()

    def _write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:  # whether a full disk ends the run is for the next save to say
            if not self._file_failed:
                self._console.alert(f"metrics.jsonl misses rows, as it cannot be written: {error.strerror}.")
            self._file_failed = True
