"""What the head makes of some micro-batches, through the pipeline with no backward pass."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pipetune.data.batches.loader import MicroBatch
from pipetune.engine.parallel.layout import Grid
from pipetune.engine.parallel.simulator import Transfer, forward_orders, with_transfers
from pipetune.general_util.distributed import World
from pipetune.models.chunked_head import Targets
from pipetune.models.layers import LayerIO

from .executor import StepExecutor
from .stage import Stage


def score(stage: Stage, grid: Grid, world: World, batches: list[MicroBatch]) -> list[float]:
    """Collective. This replica's sums of the loss's `figures` on the stage with the head, and zeros on the others."""
    return add_up(head_results(stage, grid, world, batches, stage.loss_fn.score), len(stage.loss_fn.figures))


def add_up(sums: list[Tensor], count: int) -> list[float]:
    return list(map(math.fsum, torch.stack(sums).T.tolist())) if sums else [0.0] * count


@torch.no_grad()
def head_results(
    stage: Stage, grid: Grid, world: World, batches: list[MicroBatch], head: Callable[[LayerIO, Targets], Tensor]
) -> list[Tensor]:
    """Collective. One for each micro-batch with a target, on the stage with the head."""
    passes = StepExecutor(stage, grid, world, batches, head)
    programs = with_transfers(passes.route, forward_orders(passes.route, len(passes)), lambda work: 1.0)
    for action in programs[grid.stage_of(world.rank)]:
        if isinstance(action, Transfer):
            passes.transfer(action)
        else:
            passes.await_input(action)
            passes.forward(action)
    passes.finish()
    return passes.head_results
