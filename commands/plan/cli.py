"""`pipetune plan`: its options, and the cluster that they describe."""

import argparse
import difflib
import math
from typing import TYPE_CHECKING

from pipetune.general_util.errors import UserError
from pipetune.general_util.hardware.gpus import GPUS, Gpu, named_gpu
from pipetune.general_util.hardware.instances import INSTANCES
from pipetune.launch.arguments import add_settings, read_config, whole_number

if TYPE_CHECKING:
    from pipetune.engine.planner.cluster import Cluster

GPUS_PER_HOST = 8


def add_options(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--gpu", metavar="TYPE", help=", ".join(gpu.name.replace(" ", "-") for gpu in GPUS))
    kind.add_argument("--instance", metavar="TYPE", help="such as p5.48xlarge. With neither, this machine is timed")
    parser.add_argument("--count", type=whole_number(1, 4096), metavar="N", help="GPUs or instances (1); or ranks here")
    parser.add_argument("--per-host", type=whole_number(1), metavar="N", help=f"with --gpu: GPUs ({GPUS_PER_HOST})")
    parser.add_argument("--network", type=_gigabits, metavar="GBIT", help="of each host (the instance's, or 100)")
    parser.add_argument("--jsonl", action="store_true", help="print only a line of JSON for each layout")


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    config.require("model_name_or_path")
    if arguments.per_host and not arguments.gpu:
        raise UserError("--per-host goes with --gpu.")
    if arguments.instance and arguments.instance.lower() not in INSTANCES:
        raise UserError(_unknown("--instance", arguments.instance, list(INSTANCES)) + " For another, use --gpu.")
    gpu = _find_gpu(arguments)

    from .table import show_plan

    return show_plan(config, _cluster(arguments, gpu) if gpu else None, arguments)


def _find_gpu(arguments: argparse.Namespace) -> Gpu | None:
    if arguments.instance:
        return named_gpu(INSTANCES[arguments.instance.lower()].gpu)
    if arguments.gpu is None:
        return None
    names = {gpu.name.replace(" ", "-"): gpu for gpu in GPUS}
    for name, gpu in names.items():
        if name.lower() == arguments.gpu.lower().replace(" ", "-"):
            return gpu
    raise UserError(_unknown("--gpu", arguments.gpu, list(names)))


def _unknown(option: str, given: str, known: list[str]) -> str:
    near = [name for name in known if name.lower().startswith(given.lower())] or difflib.get_close_matches(given, known)
    return f"{option} {given!r} is not known. " + (
        f"Did you mean {' or '.join(near)}?" if near else f"Known: {', '.join(known)}."
    )


def _cluster(arguments: argparse.Namespace, gpu: Gpu) -> "Cluster":
    from pipetune.engine.planner.cluster import GIB, USUAL_NETWORK, Cluster

    ranks, per_host = arguments.count or 1, arguments.per_host or GPUS_PER_HOST
    host_bytes, network = math.inf, USUAL_NETWORK
    if arguments.instance:
        instance = INSTANCES[arguments.instance.lower()]
        ranks, per_host = ranks * instance.gpus, instance.gpus
        host_bytes, network = instance.host_gib * GIB, instance.network_gbit * 1e9 / 8
    hosts = tuple(str(rank // per_host) for rank in range(ranks))
    return Cluster(hosts, gpu, gpu.usable_gib * GIB, host_bytes, arguments.network or network)


def _gigabits(text: str) -> float:
    """A rate in Gbit/s, as bytes a second."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return float(text) * 1e9 / 8
