"""Settling schedule, partition and activation_checkpointing where they say auto: the fastest choice that fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pipetune.engine.parallel.layout import Grid, Layout, plan_grid
from pipetune.engine.parallel.simulator import Order
from pipetune.models.costs import Costs, straight_partition, v_chunks, v_partition

from .forecast import Forecast, Forecaster
from .memory import MemoryModel

QUICK = 600  # pieces of work to simulate when cuts are compared


def choose_grid(forecaster: Forecaster, global_batch_size: int | None = None) -> Grid:
    """dualpipev is never tried: zero_bubble takes its order where that is the better one."""
    config, source, hosts = forecaster.config, forecaster.source, list(forecaster.machine.hosts)
    grid = plan_grid(config, source, hosts, global_batch_size)
    if (config.schedule, config.partition) != ("auto", "auto") or not 1 < grid.stages <= source.layer_count / 2:
        return grid
    variants = (config.model_copy(update={"schedule": schedule}) for schedule in ("1f1b", "zero_bubble"))
    grids = (plan_grid(variant, source, hosts, global_batch_size) for variant in variants)
    return min((fit(forecaster, grid) for grid in grids), key=rank).layout.grid


def rank(forecast: Forecast) -> tuple[float, float]:
    """Lower is better."""
    return max(0.0, max(forecast.device_bytes) - forecast.machine.aim), forecast.seconds


def fit(forecaster: Forecaster, grid: Grid) -> Forecast:
    costs, given = forecaster.costs(grid), forecaster.config.partition
    if given != "auto":
        return forecaster.forecast(_with_recomputation(forecaster, Layout(grid, given, costs)))

    def load(stage: int, blocks: int) -> tuple[float, float]:
        return _rough_load(forecaster, grid, costs, stage, blocks)

    chunks = (v_partition if grid.folded else straight_partition)(costs, grid.stages, load)
    layouts = [_with_recomputation(forecaster, Layout(grid, cut, costs), QUICK) for cut in _variants(grid, chunks)]
    best = min(layouts, key=lambda layout: _quick_rank(forecaster, layout))
    return forecaster.forecast(_with_recomputation(forecaster, replace(best, recomputed=frozenset())))


def _quick_rank(forecaster: Forecaster, layout: Layout) -> tuple[float, float]:
    memory, orders = forecaster.memory(layout.grid), forecaster.orders(layout, QUICK)
    peak = max(memory.on_stage(layout, stage, order, layout.recomputed) for stage, order in enumerate(orders))
    return max(0.0, peak - forecaster.machine.aim), forecaster.seconds_of_passes(layout, QUICK)


def _variants(grid: Grid, chunks: list[int]) -> Iterator[list[int]]:
    """The first stage's blocks can lie on the way out or on the way back, and so can each other stage's odd one."""
    yield chunks
    if not grid.folded:
        return
    blocks = [chunks[stage] + chunks[-1 - stage] - 2 * (stage == 0) for stage in range(grid.stages)]
    given, half = chunks[0] - 1, blocks[0] // 2
    firsts = {given - 1, given, given + 1, half, (given + half) // 2} & set(range(blocks[0] + 1))
    seen = [chunks]
    for first in sorted(firsts):
        for odd_ones_out in (True, False):
            if (variant := v_chunks(blocks, first, odd_ones_out)) not in seen and len(seen) < max(3, 48 // grid.stages):
                seen.append(variant)
                yield variant


def _rough_load(forecaster: Forecaster, grid: Grid, costs: Costs, stage: int, blocks: int) -> tuple[float, float]:
    """The bytes that a stage would lack with so many blocks, and its time. No schedule exists yet to be played."""
    memory, size = forecaster.memory(grid), forecaster.machine.aim
    ends = [0] * (stage == 0) + [costs.blocks + 1] * (stage == grid.head_stage)
    layers = [*ends, *range(1, blocks + 1)]
    in_flight = min(forecaster.workload.batches(grid), grid.stages if grid.folded else grid.stages - stage)
    peak, count = _fewest(
        _counts_to_try(forecaster, blocks),
        lambda count: memory.on_device(layers, in_flight * memory.kept(blocks, count), count > 0),
        size,
    )
    return max(0.0, peak - size), costs.of_layers(layers) + count * costs.forward


def _fewest(counts: range, peak_with: Callable[[int], float], size: float) -> tuple[float, int]:
    """The first count of recomputed blocks that fits, or else that comes nearest, after its peak."""
    tried = []
    for count in counts:
        tried.append((peak_with(count), count))
        if tried[-1][0] <= size:
            break
    return min(tried)


def _counts_to_try(forecaster: Forecaster, blocks: int, least: int = 0) -> range:
    setting = forecaster.config.activation_checkpointing
    return range(least, blocks + 1) if setting == "auto" else range(blocks * setting, blocks * setting + 1)


def _with_recomputation(forecaster: Forecaster, layout: Layout, *most_works: int) -> Layout:
    """Recomputing changes the order, and the order the memory, so this goes round until nothing is added.

    A stage's earliest blocks come first: on the way out, micro-batches are held longest.
    """
    memory, size = forecaster.memory(layout.grid), forecaster.machine.aim
    if forecaster.config.activation_checkpointing != "auto":
        every = range(1, layout.costs.blocks + 1)
        return replace(layout, recomputed=frozenset(every if forecaster.config.activation_checkpointing else ()))
    while True:
        recomputed: set[int] = set()
        for stage, order in enumerate(forecaster.orders(layout, *most_works)):
            blocks = [layer for layer in layout.layers(stage) if 0 < layer <= layout.costs.blocks]
            counts = _counts_to_try(forecaster, len(blocks), len(layout.recomputed.intersection(blocks)))
            count = _fewest(counts, partial(_peak, memory, layout, stage, order, blocks), size)[1]
            recomputed.update(blocks[:count])
        if recomputed == layout.recomputed:
            return layout
        layout = replace(layout, recomputed=frozenset(recomputed))


def _peak(memory: MemoryModel, layout: Layout, stage: int, order: Order, blocks: list[int], count: int) -> float:
    return memory.on_stage(layout, stage, order, blocks[:count])
