"""Which rank runs which layers, and how a step's rows are divided."""

import itertools
import math
from dataclasses import dataclass, replace

from pipetune.data.batches.loader import DEFAULT_GLOBAL_BATCH_SIZE, Share
from pipetune.data.dataset import Summary
from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.models.costs import Costs, straight_partition, v_partition
from pipetune.models.source import ModelSource

from .schedules import ChunkCost, ChunkCosts, Schedule


@dataclass(frozen=True)
class Grid:
    """The part of the layout that does not depend on the data."""

    stages: int
    replicas: int
    folded: bool  # the layers run out through the stages and back, so stage 0 has the head too
    global_batch_size: int
    rows_per_micro_batch: int
    micro_batches: int
    whole_pipelines: bool = False  # consecutive ranks are the stages of a replica, not the replicas of a stage
    split: bool = False  # weight gradients wait for gaps in the schedule

    @property
    def schedule(self) -> Schedule:
        return "zero_bubble" if self.split else "dualpipev" if self.folded else "1f1b"

    def rank_of(self, stage: int, replica: int) -> int:
        return replica * self.stages + stage if self.whole_pipelines else stage * self.replicas + replica

    def stage_of(self, rank: int) -> int:
        return rank % self.stages if self.whole_pipelines else rank // self.replicas

    def replica_of(self, rank: int) -> int:
        return rank // self.stages if self.whole_pipelines else rank % self.replicas

    @property
    def head_stage(self) -> int:
        return 0 if self.folded else self.stages - 1

    def reads_data(self, rank: int) -> bool:
        return self.stage_of(rank) in (0, self.head_stage)

    def share(self, rank: int) -> Share:
        return Share(
            self.global_batch_size, self.rows_per_micro_batch, self.micro_batches, self.replica_of(rank), self.replicas
        )


@dataclass(frozen=True)
class Layout:
    grid: Grid
    chunks: list[int]  # layers in each consecutive piece of the model
    costs: Costs
    recomputed: frozenset[int] = frozenset()  # layers

    @property
    def edges(self) -> list[int]:
        return [0, *itertools.accumulate(self.chunks)]

    @property
    def pieces(self) -> list[range]:
        return [range(*pair) for pair in itertools.pairwise(self.edges)]

    def ranges(self, stage: int) -> list[range]:
        pieces = self.pieces
        return [pieces[stage], pieces[-1 - stage]] if self.grid.folded else [pieces[stage]]

    def layers(self, stage: int) -> list[int]:
        return [layer for piece in self.ranges(stage) for layer in piece]

    def piece_costs(self) -> ChunkCosts:
        def of_piece(layers: range) -> ChunkCost:
            passes = [self.costs.of_passes(layer, layer in self.recomputed) for layer in layers]
            return ChunkCost(*map(sum, zip(*passes, strict=True)))

        return tuple(map(of_piece, self.pieces))

    def load(self, stage: int) -> float:
        """The cost of a micro-batch to this stage."""
        return sum(sum(self.costs.of_passes(layer, layer in self.recomputed)) for layer in self.layers(stage))

    def describe(self) -> str:
        grid = self.grid
        lines = [
            f"{grid.stages} stage(s) x {grid.replicas} replica(s), {grid.schedule}; "
            f"{grid.global_batch_size} rows a step, in {grid.micro_batches} micro-batch(es) on each replica"
        ]
        total = sum(map(self.load, range(grid.stages)))
        for stage in range(grid.stages):
            parts = ", ".join(part for piece in self.ranges(stage) for part in self._name_layers(piece))
            count = len(self.recomputed.intersection(self.layers(stage)))
            recomputed = f"; recomputes {count} block(s)" if count else ""
            lines.append(f"  stage {stage}: {parts} ({self.load(stage) / total:.0%} of the work{recomputed})")
        return "\n".join(lines)

    def _name_layers(self, piece: range) -> list[str]:
        head = self.edges[-1] - 1
        blocks = [layer - 1 for layer in piece if 0 < layer < head]
        names = ["embedding"] if 0 in piece else []
        if blocks:
            names.append(f"blocks {blocks[0]}-{blocks[-1]}" if len(blocks) > 1 else f"block {blocks[0]}")
        return [*names, "head"] if head in piece else names


def plan_grid(config: Config, source: ModelSource, hosts: list[str], global_batch_size: int | None = None) -> Grid:
    """`global_batch_size` replaces the one that the config gives."""
    ranks = len(hosts)
    stages = config.num_stages or ranks
    if ranks % stages:
        raise UserError(f"num_stages={stages} does not divide the {ranks} rank(s). Start a multiple of {stages}.")
    if stages > source.layer_count:
        raise UserError(
            f"{stages} stages are too many for the model's {source.layer_count} layers, embedding and head included. "
            "Lower num_stages."
        )
    replicas = ranks // stages
    rows_at_once = replicas * config.per_gpu_train_batch_size
    if global_batch_size is None:
        accumulated = rows_at_once * (config.gradient_accumulation_steps or 0)
        global_batch_size = config.global_batch_size or accumulated or DEFAULT_GLOBAL_BATCH_SIZE
    micro_batches = math.ceil(global_batch_size / rows_at_once)
    folded = _is_folded(config, stages, source.layer_count, micro_batches)
    if folded:  # DeepSpeed's engine asks for this many; those without rows are left out
        micro_batches = max(micro_batches, 2 * stages)
    split = folded and config.schedule != "dualpipev"
    grid = Grid(
        stages, replicas, folded, global_batch_size, config.per_gpu_train_batch_size, micro_batches, split=split
    )
    whole = replace(grid, whole_pipelines=True)
    if config.span_hosts == "auto":
        return min(grid, whole, key=lambda option: _bytes_between_hosts(option, config, source, hosts))
    return whole if config.span_hosts == "replicas" else grid


def plan_layout(config: Config, source: ModelSource, grid: Grid, data: Summary | None) -> Layout:
    """By arithmetic alone, with no regard to memory. Without data, every token needs logits, as in generation."""
    sizes = (data.tokens, data.supervised_tokens, data.squared_lengths) if data else (1, 1, 1)
    costs = Costs.of(source, *sizes, config.activation_checkpointing is True)
    recomputed = frozenset(range(1, costs.blocks + 1) if costs.recomputes else ())
    if config.partition != "auto":
        return Layout(grid, config.partition, costs, recomputed)
    return Layout(grid, (v_partition if grid.folded else straight_partition)(costs, grid.stages), costs, recomputed)


def _is_folded(config: Config, stages: int, layers: int, micro_batches: int) -> bool:
    if config.partition != "auto":
        counts = {"auto": [stages, 2 * stages], "1f1b": [stages]}.get(config.schedule, [2 * stages])
        if len(config.partition) not in counts or sum(config.partition) != layers:
            raise UserError(
                f"partition={config.partition} does not fit. With {stages} stage(s) and schedule={config.schedule} it "
                f"needs {' or '.join(map(str, counts))} numbers (dualpipev and zero_bubble take two for each stage, in "
                f"the model's order) that add up to {layers}: the embedding, {layers - 2} blocks and the head."
            )
        return len(config.partition) == 2 * stages
    if config.schedule in ("dualpipev", "zero_bubble") and layers < 2 * stages:
        raise UserError(
            f"schedule={config.schedule} needs two layers for each of the {stages} stages, and the model has {layers}. "
            "Use schedule=1f1b or fewer stages."
        )
    if config.schedule == "auto":
        return stages > 1 and min(micro_batches, layers - 2) >= 2 * stages
    return config.schedule != "1f1b"


def _bytes_between_hosts(grid: Grid, config: Config, source: ModelSource, hosts: list[str]) -> float:
    """An estimate for one step, with 16-bit activations and fp32 gradients."""

    def apart(first: tuple[int, int], second: tuple[int, int]) -> bool:
        return hosts[grid.rank_of(*first)] != hosts[grid.rank_of(*second)]

    tokens = grid.global_batch_size * config.max_seq_length / grid.replicas
    activations = tokens * source.config.hidden_size * 2 * (4 if grid.folded else 2)
    sizes = [sum(map(math.prod, source.trained_shapes(layer).values())) for layer in range(source.layer_count)]
    ring_gradients = 2 * 4 * sum(sizes) / grid.stages * (grid.replicas - 1) / grid.replicas
    total = 0.0
    for stage, replica in itertools.product(range(grid.stages), range(grid.replicas)):
        total += ring_gradients * apart((stage, replica), (stage, (replica + 1) % grid.replicas))
        if stage:
            total += activations * apart((stage - 1, replica), (stage, replica))
        elif source.tied:
            total += 2 * 4 * sizes[0] * apart((0, replica), (grid.head_stage, replica))
    return total
