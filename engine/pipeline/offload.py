"""Keeping what waits for the backward pass in pinned host memory.

Each tensor that autograd saves in a forward pass is copied to the host on a stream of its own. Its memory is given up
once the computing stream has waited for that copy, which it does only when more than a window of bytes is under way.
The backward pass needs the tensors in about the reverse order, so each use starts the return of a further window.
The first of those starts an action earlier. A whole storage is copied once, however many views of it are saved, and
comes back with the same strides, so every kernel sees what it would have seen. The host never waits.
"""

import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

SMALLEST = 2**18  # bytes; a smaller tensor stays, as its copy would cost more than it saves
WINDOW = 2**29  # bytes on their way, in each direction
WIDEST_VIEW = 4  # A view of less than this share of its storage is of something that stays anyway.


class _Moved:
    """A storage on the host and, once it has been called back, on the device."""

    def __init__(self, host: Tensor, place: int) -> None:
        self.host, self.place = host, place
        self.returned: Tensor | None = None
        self.arrival: Any = None


class _View(NamedTuple):
    moved: _Moved
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any


class Offload:
    """One rank's copying stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.moved_bytes = 0
        self._leaving: deque[tuple[Tensor, Any]] = deque()

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Starts once all that is queued has run. Returns the event of its end."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            target.copy_(source, non_blocking=True)
        done = torch.cuda.Event()
        done.record(self.stream)
        return done

    def to_host(self, flat: Tensor) -> Tensor:
        host = torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=True)
        self._leaving.append((flat, self.copy(host, flat)))
        self.moved_bytes += flat.nbytes
        self.release(WINDOW)
        return host

    def release(self, kept_bytes: int = 0) -> None:
        """Lets go of the oldest tensors. Nothing that is queued later can overwrite them before their copies end."""
        while sum(flat.nbytes for flat, _ in self._leaving) > kept_bytes:
            torch.cuda.current_stream(self.device).wait_event(self._leaving.popleft()[1])


class Stash:
    """What one forward pass has saved."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._in_order: list[Callable[[], _Moved | None]] = []  # weak, so that each goes with its last use
        self._returning: dict[int, _Moved] = {}  # held until the computing stream has waited for them
        self._known: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @contextmanager
    def saving(self, module: nn.Module) -> Iterator[None]:
        weights = {id(parameter.untyped_storage()) for parameter in module.parameters()}
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: self._pack(tensor, weights), self._unpack):
            yield

    def call_back(self, start: int | None = None) -> None:
        """Starts the return of a window's worth, from the place `start` or the last one downwards."""
        room = WINDOW
        for place in reversed(range(len(self._in_order) if start is None else start + 1)):
            if (moved := self._in_order[place]()) is None:
                continue
            if moved.returned is None:
                moved.returned = torch.empty(moved.host.shape, dtype=moved.host.dtype, device=self._offload.device)
                moved.arrival, self._returning[place] = self._offload.copy(moved.returned, moved.host), moved
            if (room := room - moved.host.nbytes) <= 0:
                return

    def close(self) -> None:
        """After the backward pass, which may not have needed all that was called back."""
        for place in list(self._returning):
            self._await(place)

    def _pack(self, tensor: Tensor, weights: Container[int]) -> Tensor | _View:
        storage = tensor.untyped_storage()
        is_weight = id(storage) in weights or isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        if is_weight or not tensor.is_cuda or not SMALLEST <= storage.nbytes() <= WIDEST_VIEW * tensor.nbytes:
            return tensor.detach()
        versions, key = self._known.setdefault(storage, {}), (tensor.dtype, tensor._version)
        if (moved := versions[key]() if key in versions else None) is None:
            flat = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            moved = _Moved(self._offload.to_host(flat), len(self._in_order))
            versions[key] = weakref.ref(moved)
            self._in_order.append(versions[key])
        return _View(moved, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _unpack(self, saved: Tensor | _View) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        moved, shape, strides, offset = saved
        self.call_back(moved.place)
        self._await(moved.place)
        assert moved.returned is not None
        return moved.returned.as_strided(shape, strides, offset)

    def _await(self, place: int) -> None:
        if moved := self._returning.pop(place, None):
            torch.cuda.current_stream(self._offload.device).wait_event(moved.arrival)
