"""How evenly the routers use the experts, and the gradient of transformers' balancing loss.

That loss is E x sum(f x p) over the E experts. f is the share of routes that go to an expert, times the routes of a
token, and p is its mean probability. Both are pooled over all blocks and all tokens of the step. f has no gradient, so
once it is known the loss is a sum over tokens, and each router adds its own part to the backward pass. The engine
finds f by a forward pass over the step's micro-batches beforehand.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class AuxiliaryLoss(NamedTuple):
    shares: Tensor  # f, on the device
    scale: float  # the gradient of the scaled loss with respect to one token's sum(f x probabilities) in one block


class Balance:
    """The expert counts of one rank's blocks. Outside `counting_step` and `counting`, routers are left alone."""

    def __init__(self) -> None:
        self.routes: dict[int, Tensor] = {}
        """By block, the routes to each expert."""
        self.probabilities: dict[int, Tensor] = {}
        """By block, each expert's summed probability."""
        self.auxiliary: AuxiliaryLoss | None = None
        self.sums_probabilities = False
        self._is_on = False
        self._fillers: int | None = None  # set during a block's first forward pass, and so not during recomputation

    def __deepcopy__(self, memo: dict) -> "Balance":
        return self

    def watch(self, index: int, experts: nn.Module, count: int, router: nn.Module | None) -> None:
        """A block's hooks. `router` is given only if its first output is the logits of a softmax."""
        experts.register_forward_pre_hook(partial(self._count, index, count), with_kwargs=True)
        if router is not None:
            router.register_forward_hook(partial(self._after_router, index))

    @contextmanager
    def counting_step(self, sums_probabilities: bool = False, auxiliary: AuxiliaryLoss | None = None) -> Iterator[None]:
        """Starts the expert counts anew."""
        self.routes, self.probabilities = {}, {}
        self._is_on, self.sums_probabilities, self.auxiliary = True, sums_probabilities, auxiliary
        try:
            yield
        finally:
            self._is_on, self.auxiliary = False, None

    @contextmanager
    def counting(self, fillers: int) -> Iterator[None]:
        """Around a block's forward pass. Its last `fillers` tokens do not count."""
        self._fillers = fillers if self._is_on else None
        try:
            yield
        finally:
            self._fillers = None

    def _count(self, index: int, count: int, experts: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
        if self._fillers is not None:
            chosen = arguments[1] if len(arguments) > 1 else keywords["top_k_index"]
            keys = chosen[: len(chosen) - self._fillers].flatten()
            self.routes.setdefault(index, keys.new_zeros(count)).scatter_add_(0, keys, torch.ones_like(keys))

    def _after_router(self, index: int, router: nn.Module, arguments: tuple, outputs: tuple) -> tuple | None:
        logits, weights, chosen = outputs
        counted = len(logits) - (self._fillers or 0)
        if self.sums_probabilities and self._fillers is not None:
            total = logits[:counted].detach().float().softmax(1).sum(0)
            self.probabilities[index] = self.probabilities.get(index, 0) + total
        if self.auxiliary and logits.requires_grad:
            return logits, _WithAuxiliaryLoss.apply(weights, logits, counted, self.auxiliary), chosen
        return None


class _WithAuxiliaryLoss(torch.autograd.Function):
    """Passes the routing weights on. When their gradient comes back, the logits get the balancing loss's."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, logits: Tensor, counted: int, auxiliary: AuxiliaryLoss) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.counted, ctx.auxiliary = counted, auxiliary
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (logits,), (shares, scale) = ctx.saved_tensors, ctx.auxiliary
        probabilities = logits.float().softmax(1)
        for_logits = probabilities * (shares - (probabilities * shares).sum(1, keepdim=True)) * scale
        for_logits[ctx.counted :] = 0
        return gradients[0], for_logits.to(logits.dtype), None, None
