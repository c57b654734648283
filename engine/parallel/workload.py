"""The rows of a step, as far as its time and memory depend on them."""

import math
from dataclasses import dataclass, replace

from pipetune.data.dataset import Summary
from pipetune.data.prefixes import Work
from pipetune.general_util.config.schema import Config

from .layout import Grid


@dataclass(frozen=True)
class Workload:
    """An average row: its tokens, its supervised tokens, and the sum of its examples' squared lengths."""

    tokens: float
    supervised: float
    squared_lengths: float
    longest: int  # the tokens in the longest row
    rows: float = math.inf  # in an epoch
    distinct: float = 1.0  # the share of the examples' tokens that `tokens` is, where common starts are computed once
    narrowed: bool = False  # whether parts of the last block run only on the supervised tokens

    @classmethod
    def of(cls, data: Summary, longest: int, scored_prompts: float = 0.0) -> "Workload":
        """`scored_prompts` is the objective's: the share of the other tokens that count as supervised too."""
        means = (total / data.rows for total in (data.tokens, data.supervised_tokens, data.squared_lengths))
        tokens, supervised, squared_lengths = means
        supervised += scored_prompts * (tokens - supervised)
        return cls(tokens, supervised, squared_lengths, min(longest, data.tokens), data.rows)

    def with_savings(self, left: Work, narrowed: bool) -> "Workload":
        """With these shares of its work left to compute, once common starts are shared."""
        squares = self.squared_lengths * left.squared_lengths
        return replace(
            self, tokens=self.tokens * left.tokens, squared_lengths=squares, distinct=left.tokens, narrowed=narrowed
        )

    @classmethod
    def heaviest(cls, config: Config) -> "Workload":
        """The worst case: each row is one example of full length, all supervised."""
        length = config.max_seq_length
        return cls(length, length, length**2, length)

    def step_rows(self, grid: Grid) -> int:
        return int(min(grid.batch.global_batch_size, self.rows))

    def batches(self, grid: Grid) -> int:
        """The number of micro-batches that hold rows, on the replica that has most."""
        return math.ceil(self.step_rows(grid) / (grid.replicas * grid.batch.rows_per_micro_batch))

    def batch_rows(self, grid: Grid) -> float:
        return math.ceil(self.step_rows(grid) / grid.replicas) / self.batches(grid)
