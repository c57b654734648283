"""What `pipetune plan` prints."""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import torch

from pipetune.checkpoint.open_model import open_model_outline
from pipetune.data.dataset import open_dataset
from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.general_util.hardware.allocator import keep_freed_memory
from pipetune.general_util.hardware.devices import take_gpu, usable_gpus
from pipetune.launch.rank.threads import share_cores
from pipetune.models.source import ModelSource

with redirect_stdout(sys.stderr):  # DeepSpeed's log takes the stream that it finds
    from pipetune.engine.backend.ds_config import adopt_ds_cfg, read_ds_cfg
    from pipetune.engine.parallel.workload import Workload
    from pipetune.engine.planner.cluster import GIB, Cluster, local_cluster
    from pipetune.engine.planner.device_speed import DeviceSpeed, measured_speed, trial_bytes
    from pipetune.engine.planner.search import Option, list_options
    from pipetune.engine.precision import expected_numerics

STAGES_IN_A_LINE = 16
NEEDED = {"train_file": "FILE", "output_dir": "FOLDER"}


def show_plan(config: Config, described: Cluster | None, arguments: argparse.Namespace) -> int:
    """Without a described machine, this one is timed."""
    config = adopt_ds_cfg(config, read_ds_cfg(config.ds_cfg))
    source = open_model_outline(config)
    workload = _workload(config, source)
    cluster, speed = (described, None) if described else _this_machine(config, source, workload, arguments.count)
    cluster = cluster.within(config)
    options = list_options(config, source, cluster, workload, speed)
    if arguments.jsonl:
        for option in options:
            print(json.dumps(_metrics(option, config) | {"command": _command(option, config, arguments)}))
    else:
        print(_heading(config, source, options[0], _basis(described, speed)))
        for option in options:
            print(_describe(option, config))
    if not options[0].forecast.fits:
        raise UserError(
            f"No layout fits: at best, {options[0].forecast.shortage()}. Use more or larger devices, or a lower "
            "max_seq_length or per_gpu_train_batch_size."
        )
    if not arguments.jsonl:
        print(f"\nThe fastest:\n  {_command(options[0], config, arguments)}")
    return 0


def _workload(config: Config, source: ModelSource) -> Workload:
    if config.train_file is None:
        return Workload.heaviest(config)
    dataset = open_dataset("train_file", config, source.tokenizer, source.config.vocab_size)
    source.add_stop_tokens(dataset.summary.end_token_ids)  # refuses an eos_token that the data does not end with
    return Workload.of(dataset.summary, config.max_seq_length if config.packing else int(dataset.lengths.max()))


def _this_machine(
    config: Config, source: ModelSource, workload: Workload, count: int | None
) -> tuple[Cluster, DeviceSpeed | None]:
    gpus = usable_gpus(config.device, "This host")
    device = take_gpu(0, "This host") if gpus else torch.device("cpu")
    ranks = count or gpus or config.num_stages or 1
    cluster = local_cluster(device, ranks)
    if trial_bytes(source) > cluster.within(config).device_bytes / 2:  # the other half is for activations
        return cluster, None
    share_cores(ranks)
    if config.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    keep_freed_memory()
    return cluster, measured_speed(config, source, expected_numerics(config, cluster.gpu, 1), workload, device, ranks)


def _basis(described: Cluster | None, speed: DeviceSpeed | None) -> str:
    if described:
        return "All figures are estimates from the data sheet: pipetune has not run on this hardware."
    if speed:
        return "Speeds are estimates, from timing some blocks, the head and the optimiser here."
    return "The model is too large to be timed here, so the speeds only rank the layouts."


def _heading(config: Config, source: ModelSource, best: Option, basis: str) -> str:
    forecast = best.forecast
    cluster, precision = forecast.cluster, expected_numerics(config, forecast.cluster.gpu, 1).precision
    parameters = sum(
        torch.Size(shape).numel() for n in range(source.layer_count) for shape in source.shapes(n).values()
    )
    device = cluster.gpu.name if cluster.gpu and cluster.hosts[0] else "this machine's device"
    rows = "the rows of train_file" if config.train_file else "one example in each, every token trained on"
    return (
        f"{source.name}: {parameters / 1e9:,.2f}B parameters in {precision}; "
        f"a checkpoint takes {forecast.checkpoint_bytes / GIB:,.1f} GiB\n"
        f"{len(cluster.hosts)} x {device} with {cluster.device_bytes / GIB:,.1f} GiB, "
        f"on {len(set(cluster.hosts))} host(s)\n"
        f"Rows of {config.max_seq_length:,} tokens ({rows})\n{basis}"
    )


def _metrics(option: Option, config: Config) -> dict[str, Any]:
    forecast, layout = option.forecast, option.forecast.layout
    grid, gpu, stages = layout.grid, forecast.cluster.gpu, range(layout.grid.stages)
    metrics = {
        "settings": option.settings,
        "replicas": grid.replicas,
        "global_batch_size": grid.batch.global_batch_size,
        "fits": forecast.fits,
        "partition": layout.partition,
        "layers": [len(layout.layers(stage)) for stage in stages],
        "recomputed": [len(layout.recomputed.intersection(layout.layers(stage))) for stage in stages],
        "memory_gib": [size / GIB for size in forecast.device_bytes],
        "host_gib": forecast.host_bytes / GIB,
        "checkpoint_gib": forecast.checkpoint_bytes / GIB,
        "idle": forecast.idle,
        "step_seconds": forecast.seconds,
        "tokens_per_second": option.tokens_per_second,
    }
    if gpu:
        peak = gpu.peak_tflops(expected_numerics(config, gpu, 1).precision, config.tf32) * 1e12
        metrics["mfu"] = forecast.flops / forecast.seconds / len(forecast.cluster.hosts) / peak
    return metrics


def _describe(option: Option, config: Config) -> str:
    metrics, grid = _metrics(option, config), option.forecast.layout.grid
    extras = [f"{key}=true" for key, value in option.settings.items() if value is True]
    title = ", ".join([f"\n{grid.stages} stage(s) x {grid.replicas} replica(s)", grid.schedule, *extras])
    if not option.forecast.fits:
        return f"{title}: does not fit; {option.forecast.shortage()}"
    mfu = f" (MFU {metrics['mfu']:.0%})" if "mfu" in metrics else ""
    lines = [
        f"{title}: {option.tokens_per_second:,.0f} tokens/s{mfu}",
        f"  {metrics['step_seconds']:,.2f} s a step of {metrics['global_batch_size']} rows, "
        f"{metrics['idle']:.0%} idle; {metrics['host_gib']:,.1f} GiB on a host",
        _by_stage("layers", metrics["layers"]),
        *([_by_stage("recomputed", metrics["recomputed"])] if any(metrics["recomputed"]) else []),
        _by_stage("peak GiB", [f"{size:.1f}" for size in metrics["memory_gib"]]),
    ]
    return "\n".join(lines)


def _by_stage(name: str, values: Sequence[Any]) -> str:
    return "\n".join(
        f"  {'' if start else name:<10}" + "".join(f"{value:>6}" for value in values[start : start + STAGES_IN_A_LINE])
        for start in range(0, len(values), STAGES_IN_A_LINE)
    )


def _command(option: Option, config: Config, arguments: argparse.Namespace) -> str:
    cluster = option.forecast.cluster
    where = ["--hostfile", "HOSTFILE"] if len(set(cluster.hosts)) > 1 else ["--nproc", str(len(cluster.hosts))]
    chosen = [f"{key}={str(value).lower()}" for key, value in option.settings.items()]
    given = [each for each in arguments.settings if each.partition("=")[0].lstrip("+") not in option.settings]
    needed = [f"{key}={word}" for key, word in NEEDED.items() if getattr(config, key) is None]
    file = ["--config", arguments.config] if arguments.config else []
    return shlex.join(["pipetune", "train", *where, *file, *given, *chosen, *needed])
