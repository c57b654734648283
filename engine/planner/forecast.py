"""The forecast of a step's time and memory on a layout, from simulating its real schedule."""

from dataclasses import dataclass
from functools import cached_property

from pipetune.engine.parallel.layout import Grid, Layout
from pipetune.engine.parallel.schedules import build_orders, duration_under, makespan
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

LATENCY = 2e-4  # seconds for a message and the host's work around it
MOST_ACTIONS = 6000  # the most to simulate; later micro-batches only repeat the steady state
ACTIONS_PER_CHUNK = 3  # for a micro-batch: forward, backward and weights
ALL_REDUCE_BYTES = 8  # sent for each parameter: its fp32 gradient, in the reduce-scatter and in the all-gather


@dataclass(frozen=True)
class Forecast:
    layout: Layout
    seconds: float
    idle: float  # the share of the step in which the average stage neither computes nor updates
    tokens: float
    flops: float  # without recomputation
    device_bytes: list[float]  # by stage
    host_bytes: float  # on the fullest host
    checkpoint_bytes: int
    cluster: Cluster

    @property
    def excess(self) -> float:
        """The bytes that the fullest device lacks."""
        return max(0.0, max(self.device_bytes) - self.cluster.device_bytes)

    @property
    def fits(self) -> bool:
        return not self.excess and self.host_bytes <= self.cluster.host_bytes

    def shortage(self) -> str:
        if not self.excess:
            return f"a host needs about {self.host_bytes / GIB:,.1f} GiB and has {self.cluster.host_bytes / GIB:,.1f}"
        most = max(self.device_bytes)
        stage, size = self.device_bytes.index(most), self.cluster.device_bytes
        return f"stage {stage} needs about {most / GIB:,.1f} GiB and has {size / GIB:,.1f}"


@dataclass(frozen=True)
class Forecaster:
    config: Config
    source: ModelSource
    numerics: Numerics
    cluster: Cluster
    workload: Workload
    measured: DeviceSpeed | None = None

    @cached_property
    def model(self) -> Footprint:
        return Footprint.of(self.source)

    @cached_property
    def speed(self) -> DeviceSpeed:
        if self.measured or not self.cluster.gpu:
            return self.measured or TYPICAL_CPU
        return published_speed(self.cluster.gpu, self.config, self.source, self.numerics, self.workload)

    def costs(self, grid: Grid) -> Costs:
        """The layers' costs for one micro-batch, in seconds."""
        costs = costs_of(self.source, self.workload, self.workload.batch_rows(grid))
        gradient_matmuls = 2 if self.model.head_trains else 1
        head_factor = (self.config.objective_rules.logit_passes + gradient_matmuls) / (1 + gradient_matmuls)
        return costs.scaled(self.speed.block, head_factor * self.speed.head)

    def memory(self, grid: Grid) -> MemoryModel:
        return MemoryModel(self.config, self.model, self.numerics, grid, self.cluster, self.workload)

    def orders(self, layout: Layout, most_actions: int = MOST_ACTIONS) -> list[Order]:
        """Each stage's order, for at least enough micro-batches to reach the steady state."""
        grid = layout.grid
        to_steady_state, affordable = 2 * grid.stages + 2, most_actions // (ACTIONS_PER_CHUNK * grid.route.chunks)
        batches = min(self.workload.batches(grid), max(to_steady_state, affordable))
        return build_orders(grid.schedule, grid.stages, batches, layout.chunk_costs())

    def seconds_of_passes(self, layout: Layout, most_actions: int = MOST_ACTIONS) -> float:
        grid, orders = layout.grid, self.orders(layout, most_actions)
        duration = duration_under(grid.schedule, layout.chunk_costs())
        tokens = self.workload.tokens * self.workload.batch_rows(grid)
        message = tokens * self.model.width * self.numerics.dtype.itemsize / self._slowest(grid.stage_links())
        simulated = makespan(grid.route, orders, duration, LATENCY + message)
        batches, played = self.workload.batches(grid), 1 + max(action.batch for action in orders[0])
        on_links = message * grid.route.chunks_per_stage  # a micro-batch's seconds on a link, in each direction
        return max(simulated + (batches - played) * max(self._loads(layout)), batches * on_links)

    def forecast(self, layout: Layout) -> Forecast:
        grid, memory, orders = layout.grid, self.memory(layout.grid), self.orders(layout)
        stages, rows = range(grid.stages), self.workload.step_rows(grid)
        counts = [self.model.stored(layout.layers(stage), only_trained=True) for stage in stages]
        updates = [count * self.speed.update / (grid.replicas if self.numerics.zero_stage else 1) for count in counts]
        exchanges = [self._exchange(grid, stage, counts[stage]) for stage in stages]
        seconds = self.seconds_of_passes(layout) + max(exchanges) + max(updates)
        busy = rows / grid.replicas / self.workload.batch_rows(grid) * sum(self._loads(layout)) + sum(updates)
        peaks = [memory.on_stage(layout, stage, orders[stage], layout.recomputed) for stage in stages]
        return Forecast(
            layout=layout,
            seconds=seconds,
            idle=max(0.0, 1 - busy / grid.stages / seconds),
            tokens=rows * self.workload.tokens,
            flops=costs_of(self.source, self.workload, rows).total,
            device_bytes=peaks,
            host_bytes=memory.fullest_host(layout, peaks),
            checkpoint_bytes=memory.checkpoint(),
            cluster=self.cluster,
        )

    def _loads(self, layout: Layout) -> list[float]:
        return [layout.load(stage) for stage in range(layout.grid.stages)]

    def _exchange(self, grid: Grid, stage: int, count: int) -> float:
        """The seconds to sum a stage's `count` gradients among replicas and, under ZeRO, to gather the weights."""
        replicas, seconds = grid.replicas, 0.0
        if replicas > 1:
            sent = ALL_REDUCE_BYTES + (self.numerics.dtype.itemsize if self.numerics.zero_stage else 0)
            seconds += sent * count * (replicas - 1) / replicas / self._slowest(grid.replica_links())
        if self.model.tied and grid.head_stage and stage in (0, grid.head_stage):
            seconds += ALL_REDUCE_BYTES / 2 * self.model.trained[0] / self._slowest(grid.end_links())  # a ring of two
        return seconds

    def _slowest(self, pairs: list[tuple[int, int]]) -> float:
        """Bytes a second on the slowest of these links, when all are in use."""
        hosts = self.cluster.hosts
        leaving = [hosts[first] for first, second in pairs if hosts[first] != hosts[second]]
        rates = (self.cluster.link(first, second, max(1, leaving.count(hosts[first]))) for first, second in pairs)
        return min(rates, default=float("inf"))
