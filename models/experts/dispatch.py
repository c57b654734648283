"""The tokens' way to their experts and back. No token is dropped, and nothing is padded.

A token has one row for each of its experts, and the rows are sorted by expert. Under expert parallelism an all-to-all
takes each row to the rank that holds its expert, and a second one brings the result back. Their sizes depend on the
routes, so there the host waits for the device once in each block. A rank that sends or receives no row still takes
part in both.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetune.models.parallel.group import Group

from .grouped import Rows, Segments


class _Order(NamedTuple):
    """A permutation of rows, of which each `copies` consecutive ones are the same row of the source."""

    picks: Tensor  # for each sorted row, its row of the source
    inverse: Tensor  # for each unsorted row, its place among the sorted ones
    copies: int

    @classmethod
    def sorting(cls, keys: Tensor, copies: int) -> tuple["_Order", Tensor]:
        order = keys.argsort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(order // copies, inverse, copies), order

    def spread(self, source: Tensor) -> Tensor:
        return source.index_select(0, self.picks)

    def collect(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows. `index_add` would add in 16 bits, and on a GPU in no fixed order."""
        unsorted = rows.index_select(0, self.inverse)
        return unsorted.unflatten(0, (-1, self.copies)).sum(1) if self.copies > 1 else unsorted


class _Exchange(NamedTuple):
    group: Group
    sent: list[int]  # rows, by rank
    received: list[int]

    def spread(self, rows: Tensor) -> Tensor:
        return self._send(rows, self.sent, self.received)

    def collect(self, rows: Tensor) -> Tensor:
        return self._send(rows, self.received, self.sent)

    def _send(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        width = rows.shape[1]
        sizes = ([count * width for count in counts] for counts in (sent, received))
        return self.group.exchange(rows.contiguous().view(-1), *sizes).view(sum(received), width)


class _Move(torch.autograd.Function):
    """Either direction of a move is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, way: _Order | _Exchange, is_outward: bool) -> Tensor:
        ctx.back = way.collect if is_outward else way.spread
        return way.spread(rows) if is_outward else way.collect(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradients[0]), None, None


class Dispatch:
    """One micro-batch's routes in one block. Under expert parallelism, the constructor and methods are collective."""

    def __init__(self, chosen: Tensor, experts: int, group: Group) -> None:
        """`chosen` is [tokens, experts for each], among all `experts`."""
        keys = chosen.flatten()
        by_expert, order = _Order.sorting(keys, chosen.shape[1])
        counts = keys.new_zeros(experts).scatter_add_(0, keys, torch.ones_like(keys))
        self._first, self._for_weights = by_expert, _Order(order, by_expert.inverse, 1)
        self._further: list[_Order | _Exchange] = []
        if group.size == 1:
            self.segments, self.expert_of_row = Segments(counts), keys.index_select(0, order)
            return
        own = experts // group.size
        arriving = group.exchange(counts, [own] * group.size, [own] * group.size)
        sent, received = torch.stack([counts, arriving]).view(2, group.size, own).cpu()
        owners = torch.arange(own, device=keys.device).repeat(group.size)
        owners = owners.repeat_interleave(arriving, output_size=int(received.sum()))
        by_own_expert, order = _Order.sorting(owners, 1)
        self._further = [_Exchange(group, sent.sum(1).tolist(), received.sum(1).tolist()), by_own_expert]
        self.segments = Segments(arriving.view(group.size, own).sum(0), received.sum(0).tolist())
        self.expert_of_row = owners.index_select(0, order)

    def rows(self, hidden: Tensor) -> Rows:
        """[tokens, width] -> the rows of this rank's experts."""
        rows = self._outward(hidden, self._first)
        return Rows.of(rows) if self._further else Rows(rows, hidden, self._first.picks)

    def weights(self, weights: Tensor) -> Tensor:
        """[tokens, experts for each] -> [rows, 1]."""
        return self._outward(weights.reshape(-1, 1), self._for_weights)

    def combine(self, rows: Tensor) -> Tensor:
        """The rows' results -> [tokens, width]."""
        for way in reversed([self._first, *self._further]):
            rows = _Move.apply(rows, way, False)
        return rows

    def _outward(self, values: Tensor, first: _Order) -> Tensor:
        for way in (first, *self._further):
            values = _Move.apply(values, way, True)
        return values
