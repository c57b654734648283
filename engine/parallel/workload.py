"""The rows of a step, as far as its time and memory depend on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pipetune.data.dataset import PackedDataset, Summary
from pipetune.data.prefixes import Work
from pipetune.general_util.config.schema import Config

from .layout import Grid

MOST_TOKENS = 2**16  # in a micro-batch whose size is chosen; far fewer keep a GPU busy
UNSHARED = Work(1.0, 1.0)


def most_rows(row_length: int) -> int:
    return max(1, MOST_TOKENS // row_length)


def sharing_by_rows(dataset: PackedDataset, config: Config, longest: int) -> dict[int, Work]:
    """What shared prefixes leave to compute, at a few of the sizes that a micro-batch may have."""
    most = min(most_rows(longest), dataset.summary.rows, config.global_batch_size or math.inf)
    sizes = {1, min(4, most), most} if config.chooses_micro_batch else {config.micro_batch_rows}
    return {rows: dataset.left_by_sharing(rows) for rows in map(int, sizes)}


@dataclass(frozen=True)
class Workload:
    """An average row: its tokens, its supervised tokens, and the sum of its examples' squared lengths."""

    tokens: float
    supervised: float
    squared_lengths: float
    longest: int  # the tokens in the longest row
    rows: float = math.inf  # in an epoch
    left: Work = UNSHARED  # the shares of the examples' own work that the above are, once prefixes are shared
    sharing: Mapping[int, Work] = field(default_factory=dict)  # the same, by the rows of a micro-batch
    narrowed: bool = False  # whether parts of the last block run only on the supervised tokens

    @classmethod
    def of(cls, data: Summary, longest: int, scored_prompts: float = 0.0) -> "Workload":
        """`scored_prompts` is the objective's: the share of the other tokens that count as supervised too."""
        means = (total / data.rows for total in (data.tokens, data.supervised_tokens, data.squared_lengths))
        tokens, supervised, squared_lengths = means
        supervised += scored_prompts * (tokens - supervised)
        return cls(tokens, supervised, squared_lengths, min(longest, data.tokens), data.rows)

    @property
    def distinct(self) -> float:
        return self.left.tokens

    def with_savings(self, config: Config, sharing: Mapping[int, Work], narrowed: bool) -> "Workload":
        return replace(self, sharing=sharing, narrowed=narrowed).with_rows(config.micro_batch_rows)

    def with_rows(self, rows: int) -> "Workload":
        """In micro-batches of so many. A prefix that all rows share costs 1 / rows, so that is what is interpolated."""
        if not self.sharing:
            return self
        known = sorted(self.sharing, reverse=True)
        shares = zip(*(self.sharing[each] for each in known), strict=True)
        left = Work(*(float(np.interp(1 / rows, [1 / each for each in known], values)) for values in shares))
        squares = self.squared_lengths / self.left.squared_lengths * left.squared_lengths
        return replace(self, tokens=self.tokens / self.left.tokens * left.tokens, squared_lengths=squares, left=left)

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
