"""How fast a step ran, what each stage did with its time, and how much memory it has needed."""

import resource
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from pipetune.engine.pipeline.timers import Interval
from pipetune.general_util.config.schema import Config
from pipetune.general_util.distributed import World
from pipetune.general_util.hardware.gpus import find_gpu
from pipetune.general_util.tracking.metrics_file import USES_OF_TIME, Row, memory_key, share_key
from pipetune.models.costs import Costs
from pipetune.models.source import ModelSource

if TYPE_CHECKING:
    from pipetune.engine.pipeline.data_feed import StepData
    from pipetune.engine.train.setup import RunSetup


class ThroughputMeter:
    def __init__(self, config: Config, source: ModelSource, plan: "RunSetup", world: World) -> None:
        self._world, self._grid = world, plan.layout.grid
        self._peak_tflops = config.peak_tflops or _published_tflops(world.device, plan.arithmetic.precision)
        self._flops_per_token = _model_flops(source, tokens=1)
        self._flops_per_target = _model_flops(source, supervised=1)
        self._flops_per_pair = _model_flops(source, squared_lengths=1)
        self._seconds = [dict.fromkeys(USES_OF_TIME, 0.0) for _ in range(self._grid.stages)]

    def after_step(self, data: "StepData", seconds: float, intervals: Sequence[Interval] = ()) -> Row:
        """Collective, with two small messages."""
        world, grid = self._world, self._grid
        own_squares = _squared_lengths(data) if grid.stage_of(world.rank) == 0 else 0
        own_memory = [0] * world.size
        own_memory[world.rank] = _peak_bytes(world.device)
        squares, peak_tflops, unknown_devices, *memory = world.channel.sum(
            [own_squares, self._peak_tflops or 0, self._peak_tflops is None, *own_memory]
        )
        flops = (
            self._flops_per_token * data.tokens
            + self._flops_per_target * data.supervised
            + self._flops_per_pair * squares
        )
        tflops = flops / seconds / 1e12
        row: Row = {"tokens_per_second": data.tokens / seconds, "tflops_per_device": tflops / world.size}
        if not unknown_devices:
            row["mfu"] = tflops / peak_tflops
        for stage in range(grid.stages):
            fullest = max(memory[grid.rank_of(stage, replica)] for replica in range(grid.replicas))
            row[memory_key(stage)] = round(fullest / 2**30, 3)
        return row | self._shares(seconds, intervals)

    def describe_shares(self) -> str:
        """Over the steps so far, or nothing if there were none."""
        return "\n".join(
            f"stage {stage}: {spent['compute'] / total:.0%} of the time computing, {spent['waiting'] / total:.0%} "
            f"waiting, {spent['optimizer'] / total:.0%} in the optimiser"
            for stage, spent in enumerate(self._seconds)
            if (total := sum(spent.values()))
        )

    def _shares(self, seconds: float, intervals: Sequence[Interval]) -> Row:
        """Summing gradients among ranks counts as waiting."""
        grid = self._grid
        updating, computing = (
            sum(each.end - each.start for each in intervals if each.activity in activities)
            for activities in (("optimizer",), ("forward", "backward", "weights"))
        )
        own = [computing, max(0.0, seconds - computing - updating), updating]
        place = grid.stage_of(self._world.rank)
        sums = iter(self._world.channel.sum([part * (stage == place) for stage in range(grid.stages) for part in own]))
        row: Row = {}
        for stage, so_far in enumerate(self._seconds):
            spent = {use: next(sums) for use in USES_OF_TIME}
            for use, part in spent.items():
                so_far[use] += part
                row[share_key(use, stage)] = round(part / sum(spent.values()), 4)
        return row


def _model_flops(source: ModelSource, tokens: int = 0, supervised: int = 0, squared_lengths: int = 0) -> float:
    costs = Costs.of(source, tokens, supervised, squared_lengths, recompute=False)
    return costs.of_layers(list(range(source.layer_count)))


def _squared_lengths(data: "StepData") -> int:
    """An example's positions are 0 to n - 1, and the first n odd numbers add up to n squared."""
    return sum(2 * int(batch.positions.sum()) + batch.tokens for batch in data.batches if batch.tokens)


def _published_tflops(device: torch.device, precision: str) -> float | None:
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.peak_tflops(precision, torch.backends.cuda.matmul.fp32_precision == "tf32") if gpu else None


def _peak_bytes(device: torch.device) -> int:
    """Since the rank started. Resetting the peak would falsify it for whoever else reads it."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
