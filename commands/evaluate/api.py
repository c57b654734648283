"""Evaluation as a function."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from pipetune.commands.ranks import run_task
from pipetune.general_util.config.loading import ConfigSource, resolve_config
from pipetune.general_util.errors import UserError
from pipetune.launch.arguments import DEFAULT_MASTER_PORT, LaunchOptions

_WORKER = "pipetune.commands.evaluate.worker"
NOT_FOR_EVALUATION = {"save_best": False, "early_stopping": 0}
"""A run's own settings may rank by a metric that this call does not measure."""


def evaluate(
    config: ConfigSource = None,
    *,
    on_scores: Callable[[dict[str, Any]], object] | None = None,
    nproc: int | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    master_addr: str | None = None,
    master_port: int = DEFAULT_MASTER_PORT,
    env: Sequence[str] = (),
    **settings: Any,
) -> list[dict[str, Any]]:
    """Scores a model, a checkpoint, or each checkpoint in a run's folder.

    Returns a dict for each, with `model`, `step` and metrics such as `eval_loss`. `on_scores` gets each as it is ready.
    The other arguments and the errors are those of `train`.
    """
    resolved = resolve_config(config, settings | NOT_FOR_EVALUATION)
    resolved.require("model_name_or_path")
    if not resolved.eval_sets:
        raise UserError("There is nothing to evaluate on. Add eval_file=..., or train_file=... eval_fraction=....")
    results: list[dict[str, Any]] = []

    def receive(scores: dict[str, Any]) -> None:
        results.append(scores)
        if on_scores:
            on_scores(scores)

    options = LaunchOptions(nproc, None if hostfile is None else os.fspath(hostfile), master_addr, master_port, env)
    # A run's training_config.yaml may say from_scratch.
    run_task(resolved.with_settings(from_scratch=False), options, _WORKER, {}, receive)
    return results
