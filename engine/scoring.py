"""The summed loss and the right guesses of some micro-batches, through the pipeline with no backward pass."""

import math

import torch

from ..data.loader import MicroBatch
from ..general_util.distributed import World
from .layout import Grid
from .passes import Passes
from .stage import Stage
from .timetable import Transfer, forward_orders, with_transfers


@torch.no_grad()
def score(stage: Stage, grid: Grid, world: World, batches: list[MicroBatch]) -> tuple[float, int]:
    """Collective. This replica's sums on the stage with the head, and zeros on the others."""
    passes = Passes(stage, grid, world, batches, stage.loss_fn.score)
    programs = with_transfers(passes.route, forward_orders(passes.route, len(passes)), lambda work: 1.0)
    for action in programs[grid.stage_of(world.rank)]:
        if isinstance(action, Transfer):
            passes.transfer(action)
        else:
            passes.await_input(action)
            passes.forward(action)
    passes.finish()
    losses, right = torch.stack(passes.head_results).T.tolist() if passes.head_results else ([], [])
    return math.fsum(losses), int(sum(right))
