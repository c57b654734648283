"""The memory that a layout needs on each device, on each host and on disk. docs/planning.md explains the terms."""

import math
from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

from pipetune.engine.parallel.layout import Grid, Layout
from pipetune.engine.parallel.simulator import Order
from pipetune.engine.parallel.workload import Workload
from pipetune.engine.pipeline.executor import OPEN_SENDS
from pipetune.engine.precision import Numerics
from pipetune.general_util.config.schema import Config
from pipetune.models.chunked_head import LOGITS_PER_CHUNK
from pipetune.models.footprint import Footprint

from .cluster import GIB, Cluster

INTERPRETER = 0.55 * GIB
CUDA_ON_HOST = 2 * GIB
CUDA_ON_DEVICE = 2.5 * GIB  # the context, cuBLAS and NCCL
FRAGMENTATION = 1.15  # of what comes and goes during a step
REDUCE_BUCKET = 5e8  # DeepSpeed's, in elements


@dataclass(frozen=True)
class MemoryModel:
    config: Config
    model: Footprint
    arithmetic: Numerics
    grid: Grid
    machine: Cluster
    workload: Workload

    def on_device(self, layers: Collection[int], activations: float, recomputes: bool) -> float:
        """The peak of a rank, where the micro-batches in flight keep `activations` bytes at most."""
        count = self.model.stored(layers, only_trained=True)
        frozen = (self.model.stored(layers) - count) * self._size
        passes = activations + self._in_hand(layers, recomputes)
        update = self._for_update(count)
        # On a CPU's heap, the update's few large buffers do not fit into the holes that activations leave.
        changing = FRAGMENTATION * (max(passes, update) if self.machine.gpu else passes + update)
        beside = CUDA_ON_DEVICE if self.machine.gpu else self.on_host(layers)
        return frozen + count * self._state + changing + beside

    def on_host(self, layers: Collection[int]) -> float:
        """What a rank needs besides its device's memory."""
        config, count, replicas = self.config, self.model.stored(layers, only_trained=True), self.grid.replicas
        total = INTERPRETER + CUDA_ON_HOST * bool(self.machine.gpu)
        if self._offloaded:
            share = count / replicas
            # Masters, their gradients, the weights on their way back, and a buffer for the largest gradient.
            pinned = [4 * share, 4 * share, self._size * share, self._size * self.model.largest]
            total += sum(map(self._pinned, pinned)) + (4 + self._moments) * share
        if not config.save_blocking and (config.save_steps or config.save_seconds or config.save_best):
            return total + self._snapshot(layers) / replicas
        return total + (12 * self.model.largest if self.machine.gpu else 0)

    def checkpoint(self) -> int:
        return sum(self.model.trained) * self._checkpoint

    def kept(self, blocks: int, recomputed: int) -> float:
        """By one micro-batch in one piece."""
        return self._tokens * self._size * ((blocks - recomputed) * self._saved + (recomputed + 1) * self.model.width)

    def most_kept(self, layout: Layout, order: Order, recomputed: Container[int]) -> float:
        """At the fullest moment of a stage's order."""
        sizes = []
        for piece in layout.pieces:
            blocks = [layer for layer in piece if 0 < layer < self.model.head]
            sizes.append(self.kept(len(blocks), sum(layer in recomputed for layer in blocks)))
        release = "weights" if self.grid.split else "backward"
        most = now = 0.0
        for work in order:
            now += sizes[work.piece] * ((work.kind == "forward") - (work.kind == release))
            most = max(most, now)
        return most

    def on_stage(self, layout: Layout, stage: int, order: Order, recomputed: Collection[int]) -> float:
        layers = layout.layers(stage)
        recomputes = any(layer in recomputed for layer in layers)
        return self.on_device(layers, self.most_kept(layout, order, recomputed), recomputes)

    def fullest_host(self, layout: Layout, peaks: list[float]) -> float:
        totals = Counter[str]()
        for host, stage in self._places():
            totals[host] += round(self.on_host(layout.layers(stage)) if self.machine.gpu else peaks[stage])
        return max(totals.values())

    def _places(self) -> Iterable[tuple[str, int]]:
        return ((host, self.grid.stage_of(rank)) for rank, host in enumerate(self.machine.hosts))

    def _in_hand(self, layers: Collection[int], recomputes: bool) -> float:
        model, size = self.model, self._size
        messages = (OPEN_SENDS + 2) * model.width * (self.grid.stages > 1)
        in_block = self._tokens * size * (model.passing + recomputes * self._saved)
        if model.head not in layers:
            return self._tokens * size * messages + in_block
        targets = self._tokens * self.workload.supervised / self.workload.tokens
        logits = min(targets * model.vocabulary, LOGITS_PER_CHUNK[self._device])
        # Without a product that adds to fp32 in place, the head's gradient is made whole first.
        in_place = self.machine.gpu and (self.machine.gpu.tf32 or size == 4)
        in_head = 8 * logits + (0 if in_place or not model.head_trains else size * model.vocabulary * model.width)
        return self._tokens * size * messages + max(in_block, in_head + 4 * self._tokens * size * model.width)

    def _for_update(self, count: int) -> float:
        replicas = self.grid.replicas
        buckets = 8 * min(REDUCE_BUCKET + self.model.largest, count) * (replicas > 1)
        if not self.arithmetic.zero_stage or (self.arithmetic.precision == "bf16" and not self._offloaded):
            return buckets
        return (4 if self._offloaded else 8) * count / replicas + 4 * self.model.largest

    def _snapshot(self, layers: Collection[int]) -> float:
        """The bytes of a background save's copy, on all of a stage's replicas. Copies from a GPU are pinned."""
        sizes = [size for layer in layers for size in self.model.trained_tensors[layer]]
        if not self.machine.gpu:
            return sum(sizes) * self._checkpoint
        states = (self._checkpoint - self._size) // 4  # the fp32 tensors beside each weight
        is_on_host = self._offloaded or (self.arithmetic.zero_stage and self.grid.replicas > 1)  # or gathered there
        return sum(
            self._pinned(self._size * size) + states * (4 * size if is_on_host else self._pinned(4 * size))
            for size in sizes
        )

    def _pinned(self, size: float) -> float:
        """torch rounds each pinned tensor's bytes up to a power of two."""
        return 2 ** math.ceil(math.log2(max(1, size)))

    @property
    def _state(self) -> float:
        """Bytes a parameter: the weight, its gradient's sum, and this replica's part of the master and moments."""
        if not self.arithmetic.zero_stage:
            return 8 + self._moments
        return self._size + 4 + (0 if self._offloaded else (4 + self._moments) / self.grid.replicas)

    @property
    def _checkpoint(self) -> int:
        return 4 + self._moments + (0 if self._size == 4 else 2)

    @property
    def _moments(self) -> int:
        return 0 if self.config.optimizer == "sgd" else 8

    @property
    def _offloaded(self) -> bool:
        return self.config.offload_optimizer and bool(self.machine.gpu)

    @property
    def _device(self) -> str:
        return "cuda" if self.machine.gpu else "cpu"

    @property
    def _size(self) -> int:
        return self.arithmetic.dtype.itemsize

    @property
    def _tokens(self) -> int:
        return self.workload.longest * math.ceil(self.workload.batch_rows(self.grid))

    @property
    def _saved(self) -> int:
        return self.model.saved(self.arithmetic.attends_per_example, self._size)
