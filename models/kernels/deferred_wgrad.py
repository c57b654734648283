"""Weight gradients that go straight into the fp32 main gradients, at once or deferred to a gap in the schedule.

A linear layer's backward pass is two matmuls: one for the input's gradient, and one for the weight's. Autograd runs
both together, allocates the weight's gradient, and then adds it to the main gradient. Our linear layers (`linear.py`)
hide the weight from autograd and hand its matmul to `WeightGradients` as a job. A job accumulates in place, in fp32, so
there is no temporary and no rounding to 16 bits. Under `zero_bubble` the jobs of a backward pass are kept, and run
later. The price is memory: until it runs, a job keeps its layer's input and output gradient.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .matmul import add_matmul

Job = Callable[[], None]


class WeightGradients:
    """Outside `collecting`, and for a weight with a user's hook on it, all is left to autograd."""

    def __init__(
        self, parameters: Iterable[nn.Parameter] = (), main_gradient: Callable[[Any], Tensor] = attrgetter("grad")
    ) -> None:
        self.track(parameters, main_gradient)
        # It stands in for the weights in autograd's graph, so that the backward pass reaches their layers.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._collecting = False
        self._deferred: list[Job] | None = None

    def track(self, parameters: Iterable[nn.Parameter], main_gradient: Callable[[Any], Tensor]) -> None:
        """Takes over these gradients. The hooks that `parameters` have now are DeepSpeed's, and can be bypassed."""
        self.main_gradient = main_gradient
        self._own_hooks: dict[Tensor, int] = {parameter: count_hooks(parameter) for parameter in parameters}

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
    def deferring(self, active: bool = True) -> Iterator[list[Job]]:
        """Yields the list of the jobs that a backward pass defers. Without `active`, they run at once."""
        jobs: list[Job] = []
        self._deferred = jobs if active else None
        try:
            yield jobs
        finally:
            self._deferred = None

    def takes(self, weight: Tensor) -> bool:
        """Whether this weight's gradient is computed here in the present pass."""
        wanted = self._collecting and torch.is_grad_enabled() and weight.requires_grad
        return wanted and self._own_hooks.get(weight) == count_hooks(weight)

    def submit(self, weight: Tensor, gradient: Tensor, inputs: Tensor, may_defer: bool) -> None:
        """`gradient` is [tokens, out] and `inputs` is [tokens, in]."""
        job = partial(self._add, weight, gradient, inputs.detach())
        if may_defer and self._deferred is not None:
            self._deferred.append(job)
        else:
            job()

    def _add(self, weight: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        add_matmul(self.main_gradient(weight), gradient.T, inputs)


def count_hooks(parameter: Tensor) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())
