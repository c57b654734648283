"""The time and memory of a step on a layout, from the real schedules."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from pipetune.engine.parallel.layout import Grid, Layout
from pipetune.engine.parallel.schedules import build_orders, duration_under, makespan, route_of
from pipetune.engine.parallel.simulator import Order
from pipetune.engine.parallel.workload import Workload
from pipetune.engine.precision import Numerics
from pipetune.general_util.config.schema import Config
from pipetune.models.costs import Costs
from pipetune.models.footprint import Footprint
from pipetune.models.source import ModelSource

from .cluster import GIB, Cluster
from .device_speed import TYPICAL_CPU, DeviceSpeed, costs_of, published_speed
from .memory import MemoryModel

LATENCY = 2e-4  # seconds, of a message and the host's work around it
MOST_WORKS = 6000  # to simulate; later micro-batches only repeat the steady state


@dataclass(frozen=True)
class Forecast:
    layout: Layout
    seconds: float
    idle: float  # the share of the step in which the average stage neither computes nor updates
    tokens: float
    flops: float  # without recomputation
    device_bytes: list[float]  # by stage
    host_bytes: float  # on the fullest
    checkpoint_bytes: int
    machine: Cluster

    @property
    def excess(self) -> float:
        """The bytes that the fullest device lacks."""
        return max(0.0, max(self.device_bytes) - self.machine.device_bytes)

    @property
    def fits(self) -> bool:
        return not self.excess and self.host_bytes <= self.machine.host_bytes

    def shortage(self) -> str:
        if not self.excess:
            return f"a host needs about {self.host_bytes / GIB:,.1f} GiB and has {self.machine.host_bytes / GIB:,.1f}"
        most = max(self.device_bytes)
        stage, size = self.device_bytes.index(most), self.machine.device_bytes
        return f"stage {stage} needs about {most / GIB:,.1f} GiB and has {size / GIB:,.1f}"


@dataclass(frozen=True)
class Forecaster:
    config: Config
    source: ModelSource
    arithmetic: Numerics
    machine: Cluster
    workload: Workload
    measured: DeviceSpeed | None = None

    @cached_property
    def model(self) -> Footprint:
        return Footprint.of(self.source)

    @cached_property
    def pace(self) -> DeviceSpeed:
        if self.measured or not self.machine.gpu:
            return self.measured or TYPICAL_CPU
        return published_speed(self.machine.gpu, self.config, self.source, self.arithmetic, self.workload)

    def costs(self, grid: Grid) -> Costs:
        """Of a micro-batch, in seconds."""
        costs = costs_of(self.source, self.workload, self.workload.batch_rows(grid))
        products = 2 + self.model.head_trains
        head = costs.head * (products + (self.config.objective == "dpo")) / products  # DPO makes its logits twice
        return replace(costs, block=costs.block * self.pace.block, head=head * self.pace.head)

    def memory(self, grid: Grid) -> MemoryModel:
        return MemoryModel(self.config, self.model, self.arithmetic, grid, self.machine, self.workload)

    def orders(self, layout: Layout, most_works: int = MOST_WORKS) -> list[Order]:
        grid = layout.grid
        batches = min(self.workload.batches(grid), max(2 * grid.stages + 2, most_works // (3 * len(layout.chunks))))
        return build_orders(grid.schedule, grid.stages, batches, layout.piece_costs())

    def seconds_of_passes(self, layout: Layout, most_works: int = MOST_WORKS) -> float:
        grid, orders = layout.grid, self.orders(layout, most_works)
        duration = duration_under(grid.schedule, layout.piece_costs())
        tokens = self.workload.tokens * self.workload.batch_rows(grid)
        message = tokens * self.model.width * self.arithmetic.dtype.itemsize / self._slowest_between_stages(grid)
        simulated = makespan(route_of(grid.schedule, grid.stages), orders, duration, LATENCY + message)
        batches, played = self.workload.batches(grid), 1 + max(work.batch for work in orders[0])
        on_links = message * (1 + grid.folded)  # each way, for a micro-batch
        return max(simulated + (batches - played) * max(self._loads(layout)), batches * on_links)

    def forecast(self, layout: Layout) -> Forecast:
        grid, memory, orders = layout.grid, self.memory(layout.grid), self.orders(layout)
        stages, rows = range(grid.stages), self.workload.step_rows(grid)
        counts = [self.model.stored(layout.layers(stage), only_trained=True) for stage in stages]
        updates = [count * self.pace.update / (grid.replicas if self.arithmetic.zero_stage else 1) for count in counts]
        exchanges = [self._exchange(grid, stage, counts[stage]) for stage in stages]
        seconds = self.seconds_of_passes(layout) + max(exchanges) + max(updates)
        busy = rows / grid.replicas / self.workload.batch_rows(grid) * sum(self._loads(layout)) + sum(updates)
        peaks = [memory.on_stage(layout, stage, orders[stage], layout.recomputed) for stage in stages]
        return Forecast(
            layout=layout,
            seconds=seconds,
            idle=max(0.0, 1 - busy / grid.stages / seconds),
            tokens=rows * self.workload.tokens,
            flops=costs_of(self.source, self.workload, rows).of_layers(list(range(self.source.layer_count))),
            device_bytes=peaks,
            host_bytes=memory.fullest_host(layout, peaks),
            checkpoint_bytes=memory.checkpoint(),
            machine=self.machine,
        )

    def _loads(self, layout: Layout) -> list[float]:
        return [layout.load(stage) for stage in range(layout.grid.stages)]

    def _slowest_between_stages(self, grid: Grid) -> float:
        pairs = [
            (grid.rank_of(stage - 1, replica), grid.rank_of(stage, replica))
            for stage, replica in itertools.product(range(1, grid.stages), range(grid.replicas))
        ]
        return self._slowest(pairs)

    def _exchange(self, grid: Grid, stage: int, count: int) -> float:
        """Rings sum the fp32 gradients and, under ZeRO, hand round the new weights."""
        replicas, seconds = grid.replicas, 0.0
        if replicas > 1:
            rings = [
                (grid.rank_of(each, replica), grid.rank_of(each, (replica + 1) % replicas))
                for each, replica in itertools.product(range(grid.stages), range(replicas))
            ]
            sent = 8 + self.arithmetic.zero_stage * self.arithmetic.dtype.itemsize
            seconds += sent * count * (replicas - 1) / replicas / self._slowest(rings)
        if self.model.tied and grid.head_stage and stage in (0, grid.head_stage):
            ends = [(grid.rank_of(0, replica), grid.rank_of(grid.head_stage, replica)) for replica in range(replicas)]
            seconds += 4 * self.model.trained[0] / self._slowest(ends)
        return seconds

    def _slowest(self, pairs: list[tuple[int, int]]) -> float:
        """The rate of the slowest of these links, when all are in use."""
        hosts = self.machine.hosts
        leaving = [hosts[first] for first, second in pairs if hosts[first] != hosts[second]]
        rates = (self.machine.link(first, second, max(1, leaving.count(hosts[first]))) for first, second in pairs)
        return min(rates, default=float("inf"))
