"""The options of `pipetune train`, and its sweeps."""

import argparse
from typing import TYPE_CHECKING

from pipetune.commands.output import print_line
from pipetune.commands.ranks import run_job
from pipetune.general_util.errors import Stopped
from pipetune.general_util.tracking.metrics_file import Row
from pipetune.launch.arguments import (
    DEFAULT_RESTART_WAIT_SECONDS,
    LaunchOptions,
    add_host_options,
    add_settings,
    config_request,
    read_config,
    whole_number,
)
from pipetune.launch.control.exit_status import result_of
from pipetune.launch.control.stop_file import StopFile
from pipetune.launch.supervisor.screen import STDOUT, Screen

if TYPE_CHECKING:
    from pipetune.general_util.config.schema import Config


def add_options(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--list-keys", action="store_true", help="show every setting with its default, and exit")
    parser.add_argument("--cfg", choices=["job"], help="show the settings as they are composed, and exit")
    add_host_options(parser)
    parser.add_argument(
        "--max-restarts", type=whole_number(0), default=0, metavar="N", help="start again after a fault"
    )
    parser.add_argument(
        "--restart-wait",
        type=whole_number(0),
        default=DEFAULT_RESTART_WAIT_SECONDS,
        metavar="SECONDS",
        help=f"how long a restart waits for hosts ({DEFAULT_RESTART_WAIT_SECONDS})",
    )


def run(arguments: argparse.Namespace) -> int:
    from pipetune.general_util.config.loading import DEFAULTS_FILE, config_as_yaml

    from .api import train

    if arguments.list_keys:
        print(DEFAULTS_FILE.read_text(), end="")
    elif arguments.multirun:
        return _sweep(arguments)
    elif arguments.cfg:
        print_line(config_as_yaml(read_config(arguments)).rstrip())
    else:
        train(read_config(arguments), **vars(LaunchOptions.of(arguments)))
    return 0


def _sweep(arguments: argparse.Namespace) -> int:
    from pipetune.general_util.config.loading import config_as_yaml
    from pipetune.general_util.config.sweep import plan_sweep
    from pipetune.general_util.remote.retry import warn
    from pipetune.launch.sweep import run_sweep

    from .api import check_complete

    sweep, screen = plan_sweep(config_request(arguments), warn), Screen()
    if arguments.cfg:
        print_line("---\n".join(config_as_yaml(job.config) for job in sweep.jobs).rstrip())
        return 0
    for job in sweep.jobs:
        check_complete(job.config)

    def train(config: "Config", stop_file: StopFile | None) -> tuple[int, list[Row]]:
        try:
            result, metrics = run_job(config, LaunchOptions.of(arguments), sweep_stop=stop_file)
        except Stopped as error:  # Unfit hosts, which would fail every job, end the sweep at once.
            result, metrics = result_of(error), []
        if result.message:
            screen.tell(result.text)
        return result.status, metrics

    return run_sweep(sweep, train, lambda text: screen.tell(text, STDOUT))
