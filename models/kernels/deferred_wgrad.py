"""Weight gradients that go straight into the fp32 main gradients, at once or deferred to a gap in the schedule.

A linear layer's backward pass is two matmuls: one for the input's gradient, and one for the weight's. Autograd runs
both together, allocates the weight's gradient, and then adds it to the main gradient. Our linear layers (`linear.py`)
hide the weight from autograd and hand its matmul to `WeightGradients` as a job. A job accumulates in place, in fp32, so
there is no temporary and no rounding to 16 bits. Under `zero_bubble` the jobs of a backward pass are kept, and run
later. The price is memory: until it runs, a job keeps its layer's input and output gradient.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .matmul import ALIGNMENT, add_matmul

LOOKAHEAD = 4  # jobs whose inputs are fetched ahead: more than the projections that share one


class RemoteInputs(Protocol):
    """A layer's inputs, which other ranks hold in part."""

    def prepare(self) -> None:
        """Collective. Starts to fetch them, if that has not begun."""

    def take(self) -> Tensor:
        """Collective. [tokens, in], once for each layer that has them."""


class Job(NamedTuple):
    """The matmul for one weight's gradient."""

    add: Callable[[Tensor], None]
    inputs: Tensor | RemoteInputs

    def __call__(self) -> None:
        self.add(self.inputs if isinstance(self.inputs, Tensor) else self.inputs.take())


def run_jobs(jobs: list[Job]) -> None:
    """Runs deferred jobs from the last to the first, and lets go of each."""
    while jobs:
        for job in reversed(jobs[-LOOKAHEAD:]):
            if not isinstance(job.inputs, Tensor):
                job.inputs.prepare()
        jobs.pop()()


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
        self._gap_fillers: deque[Job] | None = None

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
        self._deferred, self._gap_fillers = jobs if active else None, deque()
        try:
            yield jobs
            while self._gap_fillers:
                self.fill_gap()
        finally:
            self._deferred = self._gap_fillers = None

    @property
    def is_deferring(self) -> bool:
        return self._deferred is not None

    def takes(self, weight: Tensor) -> bool:
        """Whether this weight's gradient is computed here in the present pass."""
        wanted = self._collecting and torch.is_grad_enabled() and weight.requires_grad
        return wanted and self._own_hooks.get(weight) == count_hooks(weight)

    def submit(
        self, weight: Tensor, gradient: Tensor, inputs: Tensor | RemoteInputs, may_defer: bool, gaps: int = 0
    ) -> None:
        """`gradient` is [tokens, out] and `inputs` is [tokens, in].

        With `gaps`, the job is cut into so many, which run during this backward pass's next collectives.
        """
        inputs = inputs.detach() if isinstance(inputs, Tensor) else inputs
        if gaps and self._gap_fillers is not None:
            step = ALIGNMENT * -(-len(weight) // (ALIGNMENT * gaps))
            parts = (slice(start, start + step) for start in range(0, len(weight), step))
            self._gap_fillers += (Job(partial(self._add, weight, gradient, rows=rows), inputs) for rows in parts)
        else:
            self.submit_job(partial(self._add, weight, gradient), inputs, may_defer)

    def submit_job(self, add: Callable[[Tensor], None], inputs: Tensor | RemoteInputs, may_defer: bool) -> None:
        """`add` takes the inputs, and adds to a main gradient."""
        if may_defer and self._deferred is not None:
            self._deferred.append(Job(add, inputs))
        else:
            Job(add, inputs)()

    def fill_gap(self) -> None:
        if self._gap_fillers:
            self._gap_fillers.popleft()()

    def _add(self, weight: Tensor, gradient: Tensor, inputs: Tensor, rows: slice = slice(None)) -> None:
        add_matmul(self.main_gradient(weight)[rows], gradient.T[rows], inputs)


def count_hooks(parameter: Tensor) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())
