"""Using every link and group once, while the GPUs have room.

NCCL allocates buffers at the first use of a group, an algorithm or a link's direction. It cannot reclaim torch's cache,
so a first use at a step's memory peak fails, even where the step itself would fit.
"""

from collections.abc import Iterable

import deepspeed.comm
import torch
import torch.distributed as dist

from pipetune.engine.parallel.layout import Grid
from pipetune.engine.parallel.mesh import PIPE
from pipetune.general_util.distributed import World

LARGE_MESSAGE = 2**22  # fp32 numbers; NCCL picks its algorithm by the size


def connect_links(grid: Grid, world: World) -> None:
    """Collective. Sends a number both ways between neighbouring stages."""
    number = torch.zeros(1, device=world.device)
    dist.all_reduce(number)  # a group's first use needs all of its ranks, and a link has only two
    stage, ranks = grid.stage_of(world.rank), grid.mesh.group(world.rank, PIPE)
    # Link i joins stages i and i + 1. With the even links first, half of all links connect at once.
    for link in sorted((link for link in (stage - 1, stage) if 0 <= link < grid.stages - 1), key=lambda link: link % 2):
        for sender, receiver in ((link, link + 1), (link + 1, link)):
            if stage == sender:
                dist.send(number, ranks[receiver])
            else:
                dist.recv(number, ranks[sender])
    world.heartbeat()


def connect_groups(groups: Iterable[dist.ProcessGroup], world: World) -> None:
    """Collective. All ranks list their groups in the same order. gloo needs none of this."""
    if world.device.type != "cuda":
        return
    for group in groups:
        for size in (1, LARGE_MESSAGE // group.size()) if group.size() > 1 else (1,):
            message = torch.zeros(size * group.size(), device=world.device)
            dist.all_reduce(message, group=group)
            dist.broadcast(message, group=group, group_src=0)
            deepspeed.comm.all_gather_into_tensor(message, message.new_zeros(size), group=group)  # as ZeRO does
        world.heartbeat()
