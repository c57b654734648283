"""Tensor parallelism with a split sequence (Korthikanti et al., "Reducing Activation Recomputation").

A block has two regions, the attention and the MLP. Inside one, a rank has all tokens and a slice of each projection.
Between them, it has a share of the tokens, whole in width. So a region begins with an all-gather of the tokens, and
ends with a reduce-scatter of its partial sums. The backward pass has the same two, exchanged. Shares are equal, so the
last may end in up to `ranks - 1` filler rows. No token attends to those, and their gradient is zero.

The gathered input is not kept: it is gathered again for the weight gradients, ahead of their matmuls. The weight
gradients of the row-wise projections need no message, so they are computed while the backward pass's collectives run.
The forward pass has nothing to compute during its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipetune.models.arch.tensor_plan import Style
from pipetune.models.kernels.deferred_wgrad import WeightGradients
from pipetune.models.kernels.linear import set_sharding

from .group import Group, Pending

MLP_GAPS = 3  # of a block's four collectives in the backward pass, those that the MLP's row-wise gradient is cut up for

Meanwhile = Callable[[], None]


def share_length(tokens: int, ranks: int) -> int:
    return -(-tokens // ranks)


def gather_tokens(own: Tensor, group: Group, tokens: int | None = None, meanwhile: Meanwhile | None = None) -> Tensor:
    """[share, width] -> [tokens, width]. `meanwhile` runs during the backward pass's collective."""
    whole = _Gather.apply(own, group, meanwhile)
    return whole if tokens in (None, len(whole)) else whole[:tokens]


def scatter_tokens(partial: Tensor, group: Group, meanwhile: Meanwhile | None = None) -> Tensor:
    """[tokens, width] -> [share, width] of the sum over the ranks."""
    return _Scatter.apply(_padded(partial, group.size), group, meanwhile)


def _padded(rows: Tensor, ranks: int) -> Tensor:
    return nn.functional.pad(rows, (0, 0, 0, missing)) if (missing := -len(rows) % ranks) else rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Group, meanwhile: Meanwhile | None) -> Tensor:
        ctx.group, ctx.meanwhile = group, meanwhile
        return group.start_gather(own).result()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _after(ctx.group.start_sum_scatter(gradients[0]), ctx.meanwhile), None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group, meanwhile: Meanwhile | None) -> Tensor:
        ctx.group, ctx.meanwhile = group, meanwhile
        return group.start_sum_scatter(partial).result()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _after(ctx.group.start_gather(gradients[0]), ctx.meanwhile), None, None


def _after(pending: Pending, meanwhile: Meanwhile | None) -> Tensor:
    if meanwhile:
        meanwhile()
    return pending.result()


class _Regathered:
    """A region's input, of which this rank keeps its share until the weight gradients need all of it."""

    def __init__(self, own: Tensor, group: Group, tokens: int) -> None:
        self.users = 0
        self._own: Tensor | None = own
        self._group, self._tokens = group, tokens
        self._pending: Pending | None = None

    def prepare(self) -> None:
        if self.users and self._own is not None:
            self._pending = self._group.start_gather(self._own)
            self._own = None

    def take(self) -> Tensor:
        self.prepare()
        assert self._pending
        whole = self._pending.result()[: self._tokens]
        self.users -= 1
        if not self.users:
            self._pending = None
        return whole


@dataclass
class _Input:
    own: Tensor  # [share, width]
    whole: Tensor  # [1, tokens, width]
    again: _Regathered


class _Region:
    """The hooks on a block's attention or MLP."""

    def __init__(self, module: nn.Module, group: Group, gradients: WeightGradients) -> None:
        self.group, self._gradients = group, gradients
        self.input: _Input | None = None
        """Set while the module runs."""
        module.register_forward_pre_hook(self._enter, with_kwargs=True)
        module.register_forward_hook(self._leave, always_call=True)  # Recomputation ends a pass with an exception.

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        own = (arguments[0] if arguments else keywords["hidden_states"]).squeeze(0)
        # Attention must not see the filler rows. To the MLP they do no harm.
        tokens = keywords["position_embeddings"][0].shape[1] if "position_embeddings" in keywords else None
        whole = gather_tokens(own, self.group, tokens, self._gradients.fill_gap).unsqueeze(0)
        self.input = _Input(own, whole, _Regathered(own.detach(), self.group, whole.shape[1]))
        return ((whole, *arguments[1:]), keywords) if arguments else ((), keywords | {"hidden_states": whole})

    def _leave(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        given, self.input = self.input, None
        if output is None or given is None:
            return None
        again = given.again if given.again.users else None

        def meanwhile() -> None:
            if again and not self._gradients.is_deferring:
                again.prepare()
            self._gradients.fill_gap()

        partial, *rest = output if isinstance(output, tuple) else (output,)
        own = scatter_tokens(partial.squeeze(0), self.group, meanwhile).unsqueeze(0)
        return (own, *rest) if isinstance(output, tuple) else own


@dataclass(frozen=True)
class ColumnWise:
    """A projection's part in its region: see `Sharding` in kernels/linear.py."""

    region: _Region
    regathers: bool
    gaps = 0
    adds_bias = True

    def input_for_later(self, inputs: Tensor) -> _Regathered | None:
        given = self.region.input
        if not (self.regathers and given and inputs is given.whole):  # A user's hook may have made another input.
            return None
        given.again.users += 1
        return given.again

    def on_each_token(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Each rank does its own share, so that a token has one dropout mask, and only the share is saved."""
        given, group = self.region.input, self.region.group
        if given and inputs is given.whole:
            own = given.own
        else:
            own = _padded(inputs.squeeze(0), group.size).chunk(group.size)[group.index]
        return gather_tokens(function(own), group, inputs.shape[1]).unsqueeze(0)


@dataclass(frozen=True)
class RowWise:
    """A projection's part in its region: see `Sharding` in kernels/linear.py."""

    gaps: int
    adds_bias: bool

    def input_for_later(self, inputs: Tensor) -> None:
        return None

    def on_each_token(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        return function(inputs)


def split_block(
    decoder: nn.Module, styles: dict[str, Style], group: Group, gradients: WeightGradients, regathers: bool
) -> None:
    """Joins a decoder layer that holds this rank's slices to the other ranks'. `styles` are by path."""
    names = dict.fromkeys(path.partition(".")[0] for path in styles)
    regions = {name: _Region(decoder.get_submodule(name), group, gradients) for name in names}
    for path, style in styles.items():
        name, projection = path.partition(".")[0], decoder.get_submodule(path)
        if style == "column":
            set_sharding(projection, ColumnWise(regions[name], regathers))
            continue
        set_sharding(projection, RowWise(MLP_GAPS if name == "mlp" else 1, adds_bias=group.index == 0))
        if up := getattr(projection, "lora_B", None):  # Deferred, its gradient would keep that of all tokens alive.
            set_sharding(up, RowWise(1, adds_bias=False))
