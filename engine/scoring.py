"""The summed loss and the right guesses of some micro-batches, through the pipeline with no backward pass."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ..data.loader import MicroBatch
from ..general_util.distributed import World
from .layout import Grid
from .stage import Stage
from .timetable import Route, Transfer, Work, forward_orders, with_transfers


@torch.no_grad()
def score(stage: Stage, grid: Grid, world: World, batches: list[MicroBatch]) -> tuple[float, int]:
    """Collective. This replica's sums on the stage with the head, and zeros on the others."""
    route, own, replica = Route(grid.stages, grid.folded), grid.stage_of(world.rank), grid.replica_of(world.rank)
    lengths = world.channel.gather([batch.tokens for batch in batches if batch.tokens])[grid.rank_of(0, replica)]
    layers = dict(zip(route.pieces_of(own), stage.pieces(), strict=True))
    results: dict[Work, tuple[Tensor, Tensor]] = {}
    requests: dict[Work, list] = {}
    sums: list[Tensor] = []
    for action in with_transfers(route, forward_orders(route, len(lengths)), lambda work: 1.0)[own]:
        if isinstance(action, Transfer):
            work = action.work
            if action.kind == "send":
                peer = grid.rank_of(route.stage_of(work.piece + 1), replica)
                requests[work] = [dist.isend(part.contiguous(), peer) for part in results.pop(work)]
            else:
                tokens, peer = lengths[work.batch], grid.rank_of(route.stage_of(work.piece), replica)
                hidden = torch.empty(tokens, stage.width, dtype=stage.dtype, device=world.device)
                results[work] = hidden, torch.empty(tokens, dtype=torch.int64, device=world.device)
                requests[work] = [dist.irecv(part, peer) for part in results[work]]
            continue
        batch = batches[action.batch]
        if needed := route.before(action):
            for request in requests.pop(needed, []):
                request.wait()
            pair = results.pop(needed)
        else:
            pair = batch.input_ids.to(world.device), batch.positions.to(world.device)
        for layer in layers[action.piece]:
            pair = layer(pair)
        if action.piece == route.pieces - 1:
            sums.append(stage.loss_fn.score(pair, batch.labels.to(world.device)))
        else:
            results[action] = pair
        world.progress()
    for waiting in requests.values():
        for request in waiting:
            request.wait()
    losses, right = torch.stack(sums).T.tolist() if sums else ([], [])
    return math.fsum(losses), int(sum(right))
