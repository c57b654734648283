"""The ranks of a job as a tensor with named axes. No other file computes a rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from deepspeed.runtime.pipe.topology import ProcessTopology

from pipetune.general_util.distributed import Channel

# These are DeepSpeed's names, and also the keywords that give a coordinate: `mesh.peer(rank, pipe=0)`.
PIPE = "pipe"
"""The axis of the stages."""
DATA = "data"
"""The axis of the replicas, which get different rows."""


@dataclass(frozen=True)
class Mesh:
    """Ranks are numbered in row-major order, so those along the last axis are neighbours, and tend to share a host."""

    axes: tuple[str, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, **sizes: int) -> Self:
        return cls(tuple(sizes), tuple(sizes.values()))

    def size(self, axis: str) -> int:
        return self.sizes[self.axes.index(axis)]

    def coordinate(self, rank: int, axis: str) -> int:
        place = self.axes.index(axis)
        return rank // math.prod(self.sizes[place + 1 :]) % self.sizes[place]

    def peer(self, rank: int, **coordinates: int) -> int:
        """The rank that has these coordinates, and those of `rank` on the other axes."""
        own = {axis: self.coordinate(rank, axis) for axis in self.axes}
        return int(self._ranks[tuple((own | coordinates).values())])

    def group(self, rank: int, axis: str) -> list[int]:
        """The ranks that differ from `rank` only along `axis`, in the order of that axis."""
        return [self.peer(rank, **{axis: coordinate}) for coordinate in range(self.size(axis))]

    def groups(self, axis: str) -> list[list[int]]:
        """Every group along `axis`."""
        return np.moveaxis(self._ranks, self.axes.index(axis), -1).reshape(-1, self.size(axis)).tolist()

    def ranks_at(self, **coordinates: int) -> list[int]:
        """The ranks that have these coordinates, in rising order."""
        return self._ranks[tuple(coordinates.get(axis, slice(None)) for axis in self.axes)].flatten().tolist()

    def sum(self, channel: Channel, values: Sequence[float], over: Sequence[str], **at: int) -> list[float]:
        """Collective. Every rank gets the sums along the axes `over`, taken at the coordinates `at`.

        An axis that is named in neither counts at coordinate 0. So ranks that hold the same tokens count them once.
        """
        counts = all(self.coordinate(channel.rank, axis) == at.get(axis, 0) for axis in self.axes if axis not in over)
        return channel.sum(values if counts else [0.0] * len(values))

    def topology(self) -> ProcessTopology:
        """The same mesh for DeepSpeed, which makes the process groups."""
        return ProcessTopology(list(self.axes), list(self.sizes))

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.arange(math.prod(self.sizes)).reshape(self.sizes)
