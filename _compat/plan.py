"""The released way to print a plan for a cluster."""

import argparse

from pipetune.commands.plan.cli import print_plan
from pipetune.commands.plan.estimate import make_plan
from pipetune.commands.plan.hardware import Hardware
from pipetune.commands.plan.train_command import Arguments
from pipetune.engine.planner.cluster import Cluster
from pipetune.general_util.config.schema import Config


def show_plan(config: Config, described: Cluster | None, arguments: argparse.Namespace) -> int:
    hardware = Hardware(count=getattr(arguments, "count", None))
    return print_plan(lambda: make_plan(config, described, hardware, Arguments()), hardware, arguments)
