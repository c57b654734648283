"""The modules that hold LoRA's matrices, under peft's names, and a check of the tokens that LoRA cannot teach."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from .adapter import Adapter
from .parameters import DOWN, UP, ParameterTarget

FAINT = 0.1  # of the median row's length
ALIKE = 0.999  # the cosine of two rows: SmolLM2's chat tokens have 0.9998, and 0.993 once it is instruction-tuned
SAMPLED_ROWS = 4096


def add_lora(layer: nn.Linear, adapter: Adapter) -> nn.Linear:
    """A layer to take its place, for the linear op. The new weights are on the meta device, to be loaded."""
    adapted = nn.Linear(layer.in_features, layer.out_features, device="meta")
    adapted.weight, adapted.bias = layer.weight, layer.bias
    adapted.lora_A = nn.Linear(layer.in_features, adapter.rank, bias=False, device="meta")
    adapted.lora_B = nn.Linear(adapter.rank, layer.out_features, bias=False, device="meta")
    adapted.lora_dropout = nn.Dropout(adapter.dropout)
    vars(adapted)["scaling"] = adapter.scale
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
