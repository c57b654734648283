"""Passing micro-batches round the pieces of a model: from the embedding to the head, and back to the embedding.

Time goes in ticks. In each, a rank first computes and then sends and receives. All ranks take the links in one order,
so nothing hangs even where a send blocks until it is received, and messages cannot overtake each other, as on NCCL.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from pipetune.engine.parallel.layout import Grid
from pipetune.general_util.distributed import World
from pipetune.models.attention.kv_cache import TokenSpan


@dataclass
class Message:
    lane: int
    """Which of the micro-batches in flight this is."""
    spans: list[TokenSpan] = field(default_factory=list)
    tensors: tuple[Tensor, ...] = ()
    """What the next layer takes."""
    tokens: list[int] = field(default_factory=list)
    """From the head: each span's next token."""
    last: bool = False


class Ring:
    """One replica's. It has a lane for each stage, so that every stage has work in every tick."""

    def __init__(self, grid: Grid, world: World) -> None:
        stages = [*range(grid.stages), *reversed(range(grid.stages * grid.folded))]
        self._world = world
        self._ranks = [grid.rank_of(stage, grid.replica_of(world.rank)) for stage in stages]
        self._stride = 1 + grid.folded  # the two pieces of a folded stage take turns
        self.size = len(stages)
        self.own = [piece for piece, rank in enumerate(self._ranks) if rank == world.rank]

    def circulate(self, work: Callable[[int, Message], Message]) -> None:
        """Give `work` each parcel that reaches one of this rank's pieces, until one marked last has been all round."""
        # Link i leaves piece i. With the even ones first, most ranks have a partner at once.
        links = {link for piece in self.own for link in (piece, (piece - 1) % self.size)}
        open_links = sorted(links, key=lambda link: (link % 2, link))
        arrived: dict[int, Message] = {}
        for tick in itertools.count():
            due = [link for link in open_links if tick >= link and (tick - link) % self._stride == 0]
            if 0 in self.own and 0 in due and tick < self.size:
                arrived[0] = Message(lane=tick // self._stride)
            leaving = {piece: work(piece, arrived.pop(piece)) for piece in self.own if piece in due}
            for link in due:
                following = (link + 1) % self.size
                parcel = leaving.pop(link) if link in self.own else self._receive(self._ranks[link])
                if following in self.own:
                    arrived[following] = parcel
                else:
                    self._send(parcel, self._ranks[following])
                if parcel.last:
                    open_links.remove(link)
            if not open_links:
                return

    def _send(self, parcel: Message, rank: int) -> None:
        forms = [(tensor.shape, str(tensor.dtype).removeprefix("torch.")) for tensor in parcel.tensors]
        label = [parcel.lane, parcel.spans, forms, parcel.tokens, parcel.last]
        self._world.channel.send(json.dumps(label).encode(), rank)  # on the CPU, so that reading it waits for no GPU
        for tensor in parcel.tensors:
            dist.send(tensor.contiguous(), rank)

    def _receive(self, rank: int) -> Message:
        lane, spans, forms, tokens, last = json.loads(self._world.channel.receive(rank))
        device = self._world.device
        tensors = tuple(torch.empty(shape, dtype=getattr(torch, dtype), device=device) for shape, dtype in forms)
        for tensor in tensors:
            dist.recv(tensor, rank)
        return Message(lane, [TokenSpan(*span) for span in spans], tensors, tokens, last)
