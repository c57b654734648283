"""The linear layer with a low-rank update, and a check of the tokens that it cannot teach.

It computes what peft's does. It is our own so that its weight gradients can be deferred.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from pipetune.models.kernels.linear import linear_forward, sharding_of

from .adapter import Adapter
from .parameters import DOWN, UP, ParameterTarget

FAINT = 0.1  # of the median row's length
ALIKE = 0.999  # the cosine of two rows: SmolLM2's chat tokens have 0.9998, and 0.993 once it is instruction-tuned
SAMPLED_ROWS = 4096


class LoraLinear(nn.Linear):
    lora_A: nn.Linear
    lora_B: nn.Linear
    lora_dropout: nn.Module
    scaling: float

    def forward(self, inputs: Tensor) -> Tensor:
        # The update comes first, so that recomputation stops before a block's last large matmul.
        sharding = sharding_of(self)
        update = self.lora_B(sharding.on_each_token(self._down, inputs) if sharding else self._down(inputs))
        return linear_forward(self, inputs) + update

    def _down(self, inputs: Tensor) -> Tensor:
        return self.lora_A(self.lora_dropout(inputs)) * self.scaling

    def add_update(self, adapter: Adapter) -> None:
        """The new weights are left on the meta device, to be loaded like the others."""
        self.lora_A = nn.Linear(self.in_features, adapter.rank, bias=False, device="meta")
        self.lora_B = nn.Linear(adapter.rank, self.out_features, bias=False, device="meta")
        self.lora_dropout = nn.Dropout(adapter.dropout)
        self.scaling = adapter.scale


def with_lora(linear: nn.Linear, adapter: Adapter) -> LoraLinear:
    """A layer to take the place of `linear`, with the same base parameters."""
    adapted = LoraLinear(linear.in_features, linear.out_features, device="meta")
    adapted.weight, adapted.bias = linear.weight, linear.bias
    adapted.add_update(adapter)
    return adapted


@torch.no_grad()
def unlearned_tokens(embedding: Tensor, used: Collection[int], added: Collection[int]) -> list[int]:
    """Of the added tokens in use, those whose rows look as pre-training leaves a token that it never saw.

    Weight decay shrinks such a row to nothing. Where it is the head's row too, it drifts just as its like do.
    """
    typical = embedding[:: max(1, len(embedding) // SAMPLED_ROWS)].float().norm(dim=1).median()
    others = sorted(token for token in added if token < len(embedding))  # a tokenizer may have more than the model
    rows = embedding[others].float()
    directions = nn.functional.normalize(rows, dim=1)
    return [
        token
        for place, token in enumerate(others)
        if token in used
        and (rows[place].norm() < FAINT * typical or (directions @ directions[place] > ALIKE).sum() > 2)
    ]


class ParameterUpdate(nn.Module):
    """The two matrices of an adapted parameter. They are left on the meta device, to be loaded like the others."""

    def __init__(self, target: ParameterTarget, scale: float) -> None:
        super().__init__()
        self.target, self.scale = target, scale
        for attribute, shape in zip(("down", "up"), target.shapes.values(), strict=True):
            self.register_parameter(attribute, nn.Parameter(torch.empty(shape, device="meta")))

    def stored_name(self, attribute: str) -> str:
        return self.target.holder + (DOWN if attribute == "down" else UP)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Copies of both matrices. It is a call, so that ZeRO-3 gathers them."""
        return self.get_parameter("down").clone(), self.get_parameter("up").clone()

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.target.factors(*self())

    def change(self) -> Tensor:
        return self.target.update(*self()) * self.scale
