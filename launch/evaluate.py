"""`pipetune eval`: a job that scores a model or a run's checkpoints. evaluate_rank.py is what it runs."""

import argparse
import json
import math
from typing import Any

from ..general_util.errors import UserError
from .arguments import add_settings


def add_options(parser: argparse.ArgumentParser) -> None:
    from .cli import add_host_options

    add_settings(parser)
    add_host_options(parser)
    parser.add_argument("--jsonl", action="store_true", help="print a JSON line for each model, with its samples")


def run(arguments: argparse.Namespace) -> int:
    from ..general_util.config_loading import load_config
    from .supervisor import Options, launch

    config = load_config(arguments.settings, arguments.config)
    config.require("model_name_or_path")
    if not config.eval_sets:
        raise UserError("There is nothing to evaluate on. Add eval_file=..., or train_file=... eval_fraction=....")
    config = config.model_copy(update={"from_scratch": False})  # as a run's own training_config.yaml may have it
    show = _print_line if arguments.jsonl else Table(config.eval_figures).add
    return launch(config, Options.of(arguments), "pipetune.launch.evaluate_rank", task={}, receive=show)


def _print_line(result: dict[str, Any]) -> None:
    finite = {key: None if _is_not_finite(value) else value for key, value in result.items()}
    print(json.dumps(finite), flush=True)


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


class Table:
    """Rows are printed as they come, since a checkpoint can take minutes."""

    def __init__(self, figures: list[str]) -> None:
        self._widths = {key: max(len(key), 10) for key in figures}
        self._begun = False

    def add(self, result: dict[str, Any]) -> None:
        if not self._begun:
            print(*(key.rjust(width) for key, width in self._widths.items()), "model", sep="  ")
        self._begun = True
        cells = [(f"{result[key]:.4f}" if key in result else "-").rjust(width) for key, width in self._widths.items()]
        print(*cells, result["model"], sep="  ")
        for sample in result.get("samples", ()):
            for key in ("prompt", "reference", "answer"):
                print(f"    {key + ':':<10} {sample[key]!r}")
        print(end="", flush=True)
