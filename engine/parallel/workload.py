"""What a step is made of, as far as its time and memory go."""

import math
from dataclasses import dataclass

from pipetune.data.dataset import Summary
from pipetune.general_util.config.schema import Config

from .layout import Grid


@dataclass(frozen=True)
class Workload:
    """Means over the rows."""

    tokens: float
    supervised: float
    squared_lengths: float
    longest: int  # of the rows
    rows: float = math.inf  # in an epoch

    @classmethod
    def of(cls, data: Summary, longest: int) -> "Workload":
        means = (total / data.rows for total in (data.tokens, data.supervised_tokens, data.squared_lengths))
        tokens, supervised, squared_lengths = means
        return cls(tokens, supervised, squared_lengths, min(longest, data.tokens), data.rows)

    @classmethod
    def heaviest(cls, config: Config) -> "Workload":
        """Each row is one example, full and all supervised."""
        length = config.max_seq_length
        return cls(length, length, length**2, length)

    def step_rows(self, grid: Grid) -> int:
        return int(min(grid.global_batch_size, self.rows))

    def batches(self, grid: Grid) -> int:
        """The micro-batches with rows in them, on the replica that has most."""
        return math.ceil(self.step_rows(grid) / (grid.replicas * grid.rows_per_micro_batch))

    def batch_rows(self, grid: Grid) -> float:
        return math.ceil(self.step_rows(grid) / grid.replicas) / self.batches(grid)
