"""Running a job on this host or on a hostfile's, and starting it again after a fault."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.tracking.metrics_file import Row
from pipetune.launch.arguments import LaunchOptions
from pipetune.launch.control.exit_status import JobResult
from pipetune.launch.control.stop_file import StopFile

from .attempt import Attempt
from .screen import Screen
from .stop_requests import StopRequests

__all__ = ["LaunchOptions", "launch"]

TRAINER = "pipetune.trainer_pipe"
_PAUSE_SECONDS = 3


def launch(
    config: Config,
    options: LaunchOptions,
    module: str = TRAINER,
    task: Any = None,
    receive: Callable[[Any], object] | None = None,
    *,
    on_end: Callable[[JobResult, list[Row]], object] | None = None,
    sweep_stop: StopFile | None = None,
) -> int:
    """Run `python -m module`, which calls `run_rank`, as every rank. Shows how the job ended, and returns its status.

    The ranks get `config` from the supervisor, not from their command line.

    A `task` is a JSON value that the ranks find in `world.task`. A job with one has nothing to save: it leaves
    output_dir to whatever trains there, speaks only on stderr, and ends at once when asked to stop. What its ranks
    give to `world.deliver` goes to `receive`, or else to stdout as JSON Lines.

    `on_end` gets the result, which is then not shown, and the rows of a training job's metrics.
    """
    options.check()
    tell = Screen().tell
    with StopRequests(config.output_dir if task is None else None, sweep_stop) as requests:
        restarts = 0
        while True:
            wait_seconds = options.restart_wait if restarts else None
            with closing(_checked_attempt(config, options, requests, wait_seconds, tell)) as attempt:
                result = attempt.run(module, task, receive or _print_json)
            is_last = not result.worth_retrying or restarts == options.max_restarts or requests.stop_reason()
            if is_last and on_end:
                on_end(result, attempt.metrics)
            elif result.message:
                tell(result.text)
            if is_last:
                return result.status
            if attempt.began:  # resume=null or a named checkpoint has been applied, and must not undo later work.
                config = config.with_settings(resume="auto")
            restarts += 1
            tell(f"Restart {restarts} of {options.max_restarts}.")
            requests.pause(_PAUSE_SECONDS)


def _print_json(result: Any) -> None:
    print(json.dumps(result), flush=True)


def _checked_attempt(
    config: Config,
    options: LaunchOptions,
    requests: StopRequests,
    wait_seconds: float | None,
    tell: Callable[[str], None],
) -> Attempt:
    """An Attempt whose hosts are fit.

    At the first start an unfit host is the user's mistake. A restart retries for `wait_seconds`, since the host may
    come back or the hostfile may change.
    """
    started, shown = time.monotonic(), None
    while True:
        with ExitStack() as cleanup:
            attempt = cleanup.enter_context(closing(Attempt(config, options, requests)))
            try:
                attempt.check()
            except UserError as error:
                if wait_seconds is None:
                    raise
                if time.monotonic() - started >= wait_seconds:
                    raise PipetuneError(
                        f"The hosts were not ready within --restart-wait {wait_seconds:g}.\n{error}"
                    ) from None
                if str(error) != shown:
                    tell(str(error))
                    tell(f"Waiting up to {wait_seconds:g} seconds for the hosts, or for a change to the hostfile.")
                shown = str(error)
            else:
                cleanup.pop_all()
                return attempt
        requests.pause(_PAUSE_SECONDS)
