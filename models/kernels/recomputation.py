"""What a block computes again in the backward pass, instead of saving it (Korthikanti et al., section 5).

`elementwise` drops the results of the norms and of the MLP's gate. They are a third of a block's activations, and cheap
to make again from inputs that are saved anyway. `keep_attention` runs the whole block again, but for the attention
kernel, whose small output takes long to compute on long rows. `True` runs all of it again.

The first two work through autograd's hooks for saved tensors. In place of a tensor that can be made again, the way to
make it is saved. So they work with any kernel, whatever it saves.
"""

import functools
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor

Recompute = Literal[False, "elementwise", "keep_attention", True]
Recomputed = Container[int] | Mapping[int, Recompute]
"""Each layer's setting, or the layers that are recomputed whole."""

_REMAKING: ContextVar["_Remaking | None"] = ContextVar("remaking", default=None)


def setting_of(recomputed: Recomputed, layer: int) -> Recompute:
    return recomputed.get(layer, False) if isinstance(recomputed, Mapping) else layer in recomputed


def runs_again(recompute: Recompute) -> bool:
    """Whether the block's matmuls do. Its weight gradients are then not deferred, which would keep their inputs."""
    return recompute in ("keep_attention", True)


class _Remaking:
    def __init__(self) -> None:
        self._ways: weakref.WeakKeyDictionary[Any, tuple[Any, Callable[[], Tensor]]] = weakref.WeakKeyDictionary()

    def offer(self, tensor: Tensor, make: Callable[[], Tensor]) -> None:
        """`make` returns a tensor with the same storage's content. It is called once, however many views are saved."""
        self._ways[tensor.untyped_storage()] = (tensor.dtype, tensor._version), functools.cache(make)

    @contextmanager
    def saving(self) -> Iterator[None]:
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
                yield
        finally:
            self._ways.clear()

    def _pack(self, tensor: Tensor) -> Tensor | tuple[Any, ...]:
        state, make = self._ways.get(tensor.untyped_storage(), (None, None))
        if state != (tensor.dtype, tensor._version):
            return tensor if tensor.is_leaf else tensor.detach()  # ZeRO-3 exchanges a parameter's data meanwhile.
        return make, tensor.shape, tensor.stride(), tensor.storage_offset()


def _unpack(saved: Tensor | tuple[Any, ...]) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved[0]().as_strided(*saved[1:])


@contextmanager
def remaking_elementwise() -> Iterator[None]:
    """Within it, the results of `cheaply` are not saved."""
    remaking = _Remaking()
    token = _REMAKING.set(remaking)
    try:
        with remaking.saving():
            yield
    finally:
        _REMAKING.reset(token)


def cheaply(kernel: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """`kernel(*inputs)`, for an element-wise kernel that saves its inputs."""
    output = kernel(*inputs)
    if remaking := _REMAKING.get():
        remaking.offer(output, functools.partial(kernel, *map(_for_later, inputs)))
    return output


def _for_later(value: Any) -> Any:
    if isinstance(value, torch.nn.Parameter):  # A norm's weight is small, and ZeRO-3 may have freed it by then.
        return value.detach().clone()
    return value.detach() if isinstance(value, Tensor) else value


class KeptAttention:
    """An attention kernel for one checkpointed pass. It keeps its outputs, and the second pass takes those."""

    def __init__(self, kernel: Callable[..., Tensor]) -> None:
        self._kernel = kernel
        self._outputs: list[tuple[Tensor, bool]] = []
        self._replay: Iterator[tuple[Tensor, bool]] | None = None

    def end_first_pass(self) -> None:
        self._replay = iter(self._outputs)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
        inputs = _Recomputed.apply(query, key, value)
        if self._replay:
            output, requires_grad = next(self._replay)
            return output.detach().requires_grad_(requires_grad)
        remaking = _Remaking()
        if node := inputs[0].grad_fn:
            again = functools.cache(lambda: node.saved_tensors)  # A checkpoint gives each tensor out only once.
            for index, tensor in enumerate(inputs):
                remaking.offer(tensor, functools.partial(lambda index: again()[index], index))
        with remaking.saving():
            output = self._kernel(*inputs, *others)
        self._outputs.append((output.detach(), output.requires_grad))
        return output


class _Recomputed(torch.autograd.Function):
    """Saves its inputs under the checkpoint's hooks, which drop them and compute them again."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients
