"""`pipetune eval`: a job that scores a model or a run's checkpoints. evaluate_rank.py is what it runs."""

import argparse
import json
import math
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from pipetune.commands.output import format_metric
from pipetune.general_util.errors import UserError
from pipetune.launch.arguments import add_settings

ALL_SETS = "(all)"


def add_options(parser: argparse.ArgumentParser) -> None:
    from pipetune.launch.arguments import add_host_options

    add_settings(parser)
    add_host_options(parser)
    parser.add_argument("--jsonl", action="store_true", help="print a JSON line for each model, with its samples")


def run(arguments: argparse.Namespace) -> int:
    from pipetune.general_util.config.loading import load_config
    from pipetune.launch.supervisor.attempt import LaunchOptions
    from pipetune.launch.supervisor.job import launch

    # A run's own settings may rank by a figure that this call does not measure.
    config = load_config([*arguments.settings, "save_best=false"], arguments.config)
    config.require("model_name_or_path")
    if not config.eval_sets:
        raise UserError("There is nothing to evaluate on. Add eval_file=..., or train_file=... eval_fraction=....")
    config = config.with_settings(from_scratch=False)  # as a run's own training_config.yaml may have it
    show = (
        _print_line if arguments.jsonl else Table(list(config.eval_sets), config.eval_metrics, config.loss_metrics).add
    )
    try:
        return launch(config, LaunchOptions.of(arguments), "pipetune.commands.evaluate.worker", task={}, receive=show)
    except BrokenPipeError:  # as after `| head`
        return 128 + signal.SIGPIPE


def _print_line(result: dict[str, Any]) -> None:
    finite = {key: None if _is_not_finite(value) else value for key, value in result.items()}
    _print(json.dumps(finite))


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


class Table:
    """A row for each model and set. Rows are printed as they come, since a checkpoint can take minutes."""

    def __init__(
        self, sets: list[str], metrics: Sequence[str], basic: Sequence[str] = ("loss", "ppl", "accuracy")
    ) -> None:
        self._figures = [*basic, *metrics]
        self._prefixes = {ALL_SETS: "eval_"} | {name: f"eval_{name}_" for name in sets if name}
        self._begun = False

    def add(self, result: dict[str, Any]) -> None:
        lines = [] if self._begun else [self._line([f"eval_{key}" for key in self._figures], "set", "model")]
        self._begun = True
        for name, prefix in self._prefixes.items():
            values = [result.get(prefix + key) for key in self._figures]
            lines.append(self._line(["-" if x is None else format_metric(x) for x in values], name, result["model"]))
            for sample in result.get("samples", ()):
                if (sample["set"] or ALL_SETS) == name:
                    lines += [f"    {key + ':':<10} {sample[key]!r}" for key in ("prompt", "reference", "answer")]
        _print("\n".join(lines))

    def _line(self, cells: list[str], name: str, model: str) -> str:
        cells = [cell.rjust(max(len(f"eval_{key}"), 11)) for key, cell in zip(self._figures, cells, strict=True)]
        if len(self._prefixes) > 1:
            cells.append(name.ljust(max(map(len, self._prefixes))))
        return "  ".join([*cells, model])


def _print(text: str) -> None:
    try:
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain too
        if isinstance(error, BrokenPipeError):
            raise
        raise UserError(f"Cannot write the scores to stdout: {error.strerror}. Choose another place.") from error
