"""Which examples share a row, and the order of the rows.

Checkpoints store a position in this order, so it must never change: a test pins it.

Rows are planned once, as lists of lengths. Each epoch then deals the examples of each length to that length's places
and shuffles the rows, so examples get new neighbours while the number of rows stays the same.
"""

import hashlib
import io
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import overload
from zipfile import BadZipFile

import numpy as np

from pipetune.general_util.files import write_atomically

# Raise this whenever a cached packing's arrays would change. tests/data/test_packing.py pins each version's.
PACKING_VERSION = 1
PAIRS_TRIED = 32
MIN_EXAMPLES_OF_A_KEPT_PLAN = 50_000


def permutation(count: int, seed: int, purpose: str) -> np.ndarray:
    """A random order from SHAKE-128, whose stream, unlike NumPy's, is fixed by a standard."""
    keys = np.frombuffer(hashlib.shake_128(f"{seed}/{purpose}".encode()).digest(8 * count), dtype="<u8")
    order = np.argsort(keys)  # much faster than a stable sort, and the same unless two keys are equal
    return order if np.diff(keys[order]).all() else np.argsort(keys, kind="stable")


def _by_length(lengths: np.ndarray) -> np.ndarray:
    # NumPy sorts 16 bits or fewer in linear time.
    return np.argsort(lengths.astype(np.min_scalar_type(lengths.max())), kind="stable")


class Rows(Sequence[list[int]]):
    """Lists of example indices, kept in arrays."""

    def __init__(self, examples: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        self._examples, self._starts, self._ends = examples, starts, ends

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows": ...
    def __getitem__(self, index: int | slice) -> "list[int] | Rows":
        if isinstance(index, slice):
            return Rows(self._examples, self._starts[index], self._ends[index])
        return sorted(self._examples[self._starts[index] : self._ends[index]].tolist())


class Packing:
    def __init__(
        self, lengths: np.ndarray, capacity: int, *, pack: bool, seed: int | None, folder: Path | None = None
    ) -> None:
        """With `seed=None` nothing is random. `folder` keeps the plans that take long to make."""
        self._lengths, self._seed, self._pack = lengths, seed, pack
        if pack:
            slow = len(lengths) >= MIN_EXAMPLES_OF_A_KEPT_PLAN
            places, self._bounds = self._kept_plan(capacity, folder) if folder and slow else self._new_plan(capacity)
            self._places_by_length = _by_length(places)
        else:
            self._bounds = np.arange(len(lengths) + 1)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _new_plan(self, capacity: int) -> tuple[np.ndarray, np.ndarray]:
        return _plan(self._lengths[self._order(len(self._lengths), "plan")].tolist(), capacity)

    def _kept_plan(self, capacity: int, folder: Path) -> tuple[np.ndarray, np.ndarray]:
        key = hashlib.sha256(f"{PACKING_VERSION} {capacity} {self._seed} ".encode())
        key.update(self._lengths.astype("<i4").tobytes())
        path = folder / f"{key.hexdigest()[:40]}.npz"
        # A zip file has checksums, so a damaged plan is made again.
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path) as kept:
            return kept["places"], kept["bounds"]
        places, bounds = self._new_plan(capacity)
        content = io.BytesIO()
        np.savez(content, places=places.astype("<i4"), bounds=bounds)
        with suppress(OSError):  # a read-only cache only costs time
            folder.mkdir(exist_ok=True)
            write_atomically(path, content.getvalue())
        return places, bounds

    def _order(self, count: int, purpose: str) -> np.ndarray:
        return np.arange(count) if self._seed is None else permutation(count, self._seed, purpose)

    def rows(self, epoch: int) -> Rows:
        examples = self._order(len(self._lengths), f"examples/{epoch}")
        starts, ends = self._bounds[:-1], self._bounds[1:]
        if not self._pack:
            return Rows(examples, starts, ends)
        dealt = np.empty_like(examples)
        dealt[self._places_by_length] = examples[_by_length(self._lengths[examples])]
        if self._seed is None:
            order = np.argsort(np.minimum.reduceat(dealt, starts))
        else:
            order = permutation(len(self), self._seed, f"rows/{epoch}")
        return Rows(dealt, starts[order], ends[order])


class _Stock:
    """The lengths that have no place yet, to be taken in turn or by size."""

    def __init__(self, lengths: list[int]) -> None:
        self.counts = Counter(lengths)
        self.sizes = sorted(self.counts)
        self._queue = iter(lengths)
        self._next = next(self._queue)
        self._taken = dict.fromkeys(self.sizes, 0)  # but still in the queue

    def next_in_turn(self) -> int:
        while self._taken[self._next]:
            self._taken[self._next] -= 1
            self._next = next(self._queue)
        return self._next

    def take(self, length: int) -> int:
        self._taken[length] += 1
        self.counts[length] -= 1
        if not self.counts[length]:
            del self.sizes[bisect_right(self.sizes, length) - 1]
        return length

    def best_fit(self, space: int) -> int:
        """A length that fills the space, else one of a pair that does, else the longest that fits."""
        if self.counts[space]:
            return space
        middle = bisect_right(self.sizes, space // 2)
        for length in reversed(self.sizes[max(0, middle - PAIRS_TRIED) : middle]):
            if self.counts[space - length] > (2 * length == space):
                return length
        return self.sizes[bisect_right(self.sizes, space) - 1]


def _plan(lengths: list[int], capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The lengths row after row, and where each row starts."""
    stock = _Stock(lengths)
    reserve = sorted(lengths)[len(lengths) // 2]
    places, bounds = array("q"), array("q", [0])
    while stock.sizes:
        places.extend(_fill_row(stock, capacity, reserve))
        bounds.append(len(places))
    return np.array(places), np.array(bounds)


def _fill_row(stock: _Stock, capacity: int, reserve: int) -> Iterator[int]:
    """The longest example, which is the hardest to place; then examples as they come; then the best fit for the rest.

    Taking them as they come keeps a row a fair sample. Best fit alone would sort the data into long and short rows.
    """
    space = capacity - stock.sizes[-1]
    yield stock.take(stock.sizes[-1])
    while stock.sizes and stock.sizes[0] <= space:
        length = stock.next_in_turn()
        if space - length < reserve:
            length = stock.best_fit(space)
        space -= length
        yield stock.take(length)
