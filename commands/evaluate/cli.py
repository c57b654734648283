"""`pipetune eval`: a job that scores a model or a run's checkpoints. Its ranks run worker.py."""

import argparse
import json
import math
from collections.abc import Sequence
from typing import Any

from pipetune.commands.output import format_metric, print_line
from pipetune.commands.ranks import start_ranks
from pipetune.general_util.errors import UserError
from pipetune.launch.arguments import LaunchOptions, add_host_options, add_settings

_WORKER = "pipetune.commands.evaluate.worker"
ALL_SETS = "(all)"
_COLUMN_WIDTH = 11  # the least, in characters


def add_options(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_host_options(parser)
    parser.add_argument("--jsonl", action="store_true", help="print a JSON line for each model, with its samples")


def run(arguments: argparse.Namespace) -> int:
    from pipetune.general_util.config.loading import load_config

    # A run's own settings may rank by a metric that this call does not measure.
    config = load_config([*arguments.settings, "save_best=false"], arguments.config)
    config.require("model_name_or_path")
    if not config.eval_sets:
        raise UserError("There is nothing to evaluate on. Add eval_file=..., or train_file=... eval_fraction=....")
    config = config.with_settings(from_scratch=False)  # A run's training_config.yaml may say true.
    table = Table(list(config.eval_sets), config.eval_metrics, config.objective_rules.eval_metrics)
    show = _print_json if arguments.jsonl else table.add
    return start_ranks(config, LaunchOptions.of(arguments), worker=_WORKER, task={}, receive=show)


def _print_json(result: dict[str, Any]) -> None:
    finite = {key: None if _is_not_finite(value) else value for key, value in result.items()}
    print_line(json.dumps(finite), "the scores")


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


class Table:
    """The table of scores, with a row for each model and set.

    Rows are printed as they come, since a checkpoint can take minutes.
    """

    def __init__(
        self, sets: list[str], metrics: Sequence[str], basic: Sequence[str] = ("loss", "ppl", "accuracy")
    ) -> None:
        self._metrics = [*basic, *metrics]
        self._prefixes = {ALL_SETS: "eval_"} | {name: f"eval_{name}_" for name in sets if name}
        self._has_header = False

    def add(self, result: dict[str, Any]) -> None:
        lines = [] if self._has_header else [self._line([f"eval_{key}" for key in self._metrics], "set", "model")]
        self._has_header = True
        for name, prefix in self._prefixes.items():
            values = [result.get(prefix + key) for key in self._metrics]
            lines.append(self._line(["-" if x is None else format_metric(x) for x in values], name, result["model"]))
            for sample in result.get("samples", ()):
                if (sample["set"] or ALL_SETS) == name:
                    lines += [f"    {key + ':':<10} {sample[key]!r}" for key in ("prompt", "reference", "answer")]
        print_line("\n".join(lines), "the scores")

    def _line(self, cells: list[str], name: str, model: str) -> str:
        cells = [
            cell.rjust(max(len(f"eval_{key}"), _COLUMN_WIDTH)) for key, cell in zip(self._metrics, cells, strict=True)
        ]
        if len(self._prefixes) > 1:
            cells.append(name.ljust(max(map(len, self._prefixes))))
        return "  ".join([*cells, model])
