"""How `pipetune train`, `eval`, `generate` and `check` start their ranks."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from pipetune.launch.arguments import LaunchOptions

from .output import EXIT_BROKEN_PIPE

if TYPE_CHECKING:
    from pipetune.general_util.config.schema import Config


def start_ranks(
    config: "Config",
    options: LaunchOptions,
    *,
    worker: str | None = None,
    task: Any = None,
    receive: Callable[[Any], object] | None = None,
) -> int:
    """Runs a job to its end, and returns the command's exit status.

    Each rank runs the module `worker`, or the trainer without one. `launch` explains `task` and `receive`.
    """
    from pipetune.launch.supervisor.job import launch  # Not at the top, so that `--help` starts at once.

    start = partial(launch, config, options, worker) if worker else partial(launch, config, options)
    try:
        return start(task=task, receive=receive)
    except BrokenPipeError:  # The reader of what `receive` prints has left, and the ranks have been ended.
        return EXIT_BROKEN_PIPE
