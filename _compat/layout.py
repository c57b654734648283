"""Released grids, layouts and costs. These adapters load while their targets do, so they import late."""

from statistics import fmean
from typing import Any

from .arguments import Function, released_form


@released_form()
def grid(
    init: Function,
    self: Any,
    stages: int,
    replicas: int,
    folded: bool,
    global_batch_size: int,
    rows_per_micro_batch: int,
    micro_batches: int,
    whole_pipelines: bool = False,
    split: bool = False,
) -> None:
    from pipetune.engine.parallel.layout import BatchShape
    from pipetune.engine.parallel.mesh import Mesh

    mesh = Mesh.of(data=replicas, pipe=stages) if whole_pipelines else Mesh.of(pipe=stages, data=replicas)
    schedule = "zero_bubble" if split else "dualpipev" if folded else "1f1b"
    init(self, mesh, BatchShape(global_batch_size, rows_per_micro_batch, micro_batches), schedule)


def rank_of(self: Any, stage: int, replica: int) -> int:
    return self.mesh.peer(0, pipe=stage, data=replica)


whole_pipelines = property(lambda grid: grid.mesh.axes[0] == "data")


def plan_grid(config: Any, source: Any, hosts: list[str], global_batch_size: int | None = None) -> Any:
    """Without a forecast, `auto` meant the V wherever there are enough blocks and micro-batches for it."""
    from pipetune.engine.planner.grids import possible_grids

    first, *others = possible_grids(config, source, hosts, global_batch_size)
    return others[0] if others and min(first.batch.micro_batches, source.layer_count - 2) >= 2 * first.stages else first


@released_form(by_block=lambda value: not isinstance(value, tuple))
def costs(
    init: Function,
    self: Any,
    block: float,
    head: float,
    blocks: int,
    recomputes: bool = False,
    matrix_share: float = 1.0,
    frozen_share: float = 0.0,
) -> None:
    from pipetune.models.costs import BlockCost

    forward = block / ((4 if recomputes else 3) - frozen_share)
    cost = BlockCost(matrix_share * forward, (1 - matrix_share) * forward, (matrix_share - frozen_share) * forward)
    init(self, (cost,) * blocks, head, recomputes)


frozen_share = property(
    lambda costs: fmean(block.matmuls - block.wgrad for block in costs.by_block) / (costs.forward or 1)
)
