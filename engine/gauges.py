"""How fast a step ran, and how much memory each stage has needed."""

import resource
from typing import TYPE_CHECKING

import torch

from ..general_util.config import Config
from ..general_util.distributed import World
from ..general_util.hardware import find_gpu
from ..general_util.metrics import Row, memory_key
from ..models.partition import Costs
from ..models.source import ModelSource

if TYPE_CHECKING:
    from .feed import StepData
    from .planning import Plan


class Gauges:
    def __init__(self, config: Config, source: ModelSource, plan: "Plan", world: World) -> None:
        self._world, self._grid = world, plan.layout.grid
        self._peak_tflops = config.peak_tflops or _published_tflops(world.device, plan.arithmetic.precision)
        self._flops_per_token = _model_flops(source, tokens=1)
        self._flops_per_target = _model_flops(source, supervised=1)
        self._flops_per_pair = _model_flops(source, squared_lengths=1)

    def after_step(self, data: "StepData", seconds: float) -> Row:
        """Collective, with one small message."""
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
