"""Which blocks get activation checkpointing: under `auto`, the fewest with which each stage fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipetune.engine.parallel.layout import Layout
from pipetune.engine.parallel.simulator import Order

from .forecast import MOST_ACTIONS, Forecaster
from .memory import MemoryModel


def with_recomputation(forecaster: Forecaster, layout: Layout, most_actions: int = MOST_ACTIONS) -> Layout:
    """Recomputation changes the order of actions, and the order changes the memory, so this repeats until both settle.

    A stage's earliest blocks go first, since micro-batches are held longest on the way out.
    """
    memory = forecaster.memory(layout.grid)
    if (setting := forecaster.config.activation_checkpointing) != "auto":
        return replace(layout, recomputed=frozenset(range(1, layout.costs.blocks + 1) if setting else ()))
    if layout.costs.recomputing_is_faster:
        return replace(layout, recomputed=frozenset(range(1, layout.costs.blocks + 1)))
    while True:
        recomputed: set[int] = set()
        for stage, order in enumerate(forecaster.orders(layout, most_actions)):
            blocks = [layer for layer in layout.layers(stage) if 0 < layer <= layout.costs.blocks]
            peak_with = partial(_peak, memory, layout, stage, order, blocks)
            _, count = fewest_recomputed(
                forecaster, len(blocks), peak_with, len(layout.recomputed.intersection(blocks))
            )
            recomputed.update(blocks[:count])
        if recomputed == layout.recomputed:
            return layout
        layout = replace(layout, recomputed=frozenset(recomputed))


def fewest_recomputed(
    forecaster: Forecaster, blocks: int, peak_with: Callable[[int], float], least: int = 0
) -> tuple[float, int]:
    """A stage's peak in bytes, and how many of its blocks it recomputes: the fewest that fit, or else the best try."""
    setting = forecaster.config.activation_checkpointing
    tried = []
    for count in range(least, blocks + 1) if setting == "auto" else [blocks if setting else 0]:
        tried.append((peak_with(count), count))
        if tried[-1][0] <= forecaster.cluster.budget:
            break
    return min(tried)


def _peak(memory: MemoryModel, layout: Layout, stage: int, order: Order, blocks: list[int], count: int) -> float:
    return memory.on_stage(layout, stage, order, blocks[:count])
