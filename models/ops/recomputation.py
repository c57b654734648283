"""What a block computes again in the backward pass, instead of saving it (Korthikanti et al., section 5).

`elementwise` is selective recomputation: it drops the results of the norms and of the MLP's gate. They are a third of a
block's activations, and follow cheaply from tensors that are saved anyway. The matmul that reads one saves a `Recipe`
for it. `keep_attention` runs the whole block again, but for the attention kernel, whose small output takes long to
compute on long rows. `True` runs all of it again.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Recompute = Literal[False, "elementwise", "keep_attention", True]


def runs_again(recompute: Recompute) -> bool:
    """Whether the block's matmuls do. Its weight gradients are then not deferred, which would keep their inputs."""
    return recompute in ("keep_attention", True)


class Recipe(NamedTuple):
    """A tensor as `compute(source)`, outside autograd."""

    source: Tensor
    compute: Callable[[Tensor], Any]

    @classmethod
    def keeping(cls, tensor: Tensor) -> "Recipe":
        return cls(tensor, lambda source: source)


class KeptAttention:
    """An attention kernel for one checkpointed pass. It keeps its outputs, and the second pass takes those.

    Kernels save their query, key and value in ways of their own. So autograd's hooks for saved tensors replace any view
    of those three by its place in them, and the backward pass reads it from the ones that were computed again.
    """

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
        node = inputs[0].grad_fn
        indices = {id(tensor.untyped_storage()): index for index, tensor in enumerate(inputs)}
        recomputed = functools.cache(lambda: node.saved_tensors)  # A checkpoint gives each tensor out only once.

        def pack(tensor: Tensor) -> Tensor | tuple[Any, ...]:
            index = indices.get(id(tensor.untyped_storage())) if node else None
            if index is None:
                return tensor if tensor.is_leaf else tensor.detach()  # ZeRO-3 exchanges a parameter's data meanwhile.
            return index, tensor.shape, tensor.stride(), tensor.storage_offset()

        def unpack(saved: Tensor | tuple[Any, ...]) -> Tensor:
            return saved if isinstance(saved, Tensor) else recomputed()[saved[0]].as_strided(*saved[1:])

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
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
