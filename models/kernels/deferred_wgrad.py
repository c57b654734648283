"""Weight gradients that go straight into their fp32 sums, at once or when the schedule has a gap for them.

Autograd would make each one as a tensor of its own, in the same call as the input's gradient, and then add it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .matmul import OneDnnLinear, add_matmul, linear, suits_onednn

Job = Callable[[], None]


class WeightGradients:
    """Outside `collecting`, and for a weight with a user's hook on it, all is left to autograd."""

    def __init__(self, parameters: Iterable[nn.Parameter], sum_of: Callable[[Any], Tensor]) -> None:
        """The hooks that `parameters` have now are DeepSpeed's, which do what is done here."""
        self.sum_of = sum_of
        # Stands in for the weights in autograd's graph, so that the backward pass reaches their layers.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._own_hooks: dict[Tensor, int] = {parameter: count_hooks(parameter) for parameter in parameters}
        self._collecting = False
        self._held: list[Job] | None = None

    def __deepcopy__(self, memo: dict) -> "WeightGradients":
        return self  # a copy of a layer does not need one of the optimiser

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self._collecting = True
        try:
            yield
        finally:
            self._collecting = False

    @contextmanager
    def holding(self, active: bool = True) -> Iterator[list[Job]]:
        """Lists the products that a backward pass leaves for later. Each keeps a layer's input and output gradient."""
        jobs: list[Job] = []
        self._held = jobs if active else None
        try:
            yield jobs
        finally:
            self._held = None

    def takes(self, weight: Tensor) -> bool:
        wanted = self._collecting and torch.is_grad_enabled() and weight.requires_grad
        return wanted and self._own_hooks.get(weight) == count_hooks(weight)

    def submit(self, weight: Tensor, gradient: Tensor, inputs: Tensor, may_wait: bool) -> None:
        job = partial(self._add, weight, gradient, inputs.detach())
        if may_wait and self._held is not None:
            self._held.append(job)
        else:
            job()

    def _add(self, weight: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        add_matmul(self.sum_of(weight), gradient.T, inputs)


class SplitLinear(OneDnnLinear):
    gradients: WeightGradients
    may_wait: bool

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.gradients.takes(self.weight):
            return (OneDnnLinear if suits_onednn(self.weight) else nn.Linear).forward(self, inputs)
        submit = partial(self.gradients.submit, self.weight, may_wait=self.may_wait)
        outputs = linear(inputs, self.weight, self.gradients.anchor, submit)
        return outputs if self.bias is None else outputs + self.bias


class DirectEmbedding(nn.Embedding):
    """Touches only the rows of a micro-batch's tokens, where autograd fills and adds a whole table."""

    gradients: WeightGradients

    def forward(self, input: Tensor) -> Tensor:
        if self.scale_grad_by_freq or not self.gradients.takes(self.weight):
            return super().forward(input)
        return _Rows.apply(input, self.gradients.anchor, self)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, anchor: Tensor, layer: DirectEmbedding) -> Tensor:
        ctx.ids, ctx.layer = ids.flatten(), layer
        return nn.Embedding.forward(layer, ids)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ids, layer, gradient = ctx.ids, ctx.layer, gradients[0].flatten(0, -2).float()
        if layer.padding_idx is not None:
            gradient = gradient.masked_fill((ids == layer.padding_idx).unsqueeze(1), 0)
        layer.gradients.sum_of(layer.weight).index_add_(0, ids, gradient)
        return None, None, None


def redirect_gradients(module: nn.Module, gradients: WeightGradients, may_wait: bool) -> None:
    for child in module.modules():
        if type(child) in (nn.Linear, OneDnnLinear):
            child.__class__ = SplitLinear
            vars(child).update(gradients=gradients, may_wait=may_wait)
        elif type(child) is nn.Embedding:
            child.__class__ = DirectEmbedding
            vars(child).update(gradients=gradients)


def count_hooks(parameter: Tensor) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())
