"""The embedding's rows and the head's logits, split by vocabulary among the tensor-parallel ranks."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from pipetune.models.arch.param_spec import Split, cut

from .group import Group

LOSS_STATISTICS = 3  # fp32 numbers that each rank sends for a target


@dataclass(frozen=True)
class SplitVocabulary:
    group: Group
    size: int

    @cached_property
    def own(self) -> range:
        return cut(self.size, self.group.size)[self.group.index]

    @property
    def widest(self) -> int:
        return -(-self.size // self.group.size)

    def local(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row on this rank, or any row for another rank's, and [ids, 1]: whether it is this rank's."""
        rows = (ids - self.own.start).clamp(0, len(self.own) - 1)
        return rows, (rows + self.own.start == ids).unsqueeze(1)

    def whole(self, logits: Tensor) -> Tensor:
        """Collective. [tokens, own rows] -> [tokens, vocabulary]."""
        parts = self.group.stack(nn.functional.pad(logits, (0, self.widest - len(self.own))))
        return Split(1, (self.size,)).join(parts.unbind())

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, scale: Tensor | float | None
    ) -> tuple[Tensor, Tensor | None]:
        """Collective. Each token's loss and, given a scale, the gradient of this rank's logits in their place.

        No logits travel. Each rank sends its greatest, its sum of exponentials below that, and the target's logit.
        """
        rows, is_own = self.local(labels)
        rows = rows.unsqueeze(1)
        greatest, target = logits.amax(dim=1, keepdim=True), logits.gather(1, rows).masked_fill(~is_own, 0)
        sums = logits.sub_(greatest).exp_().sum(dim=1, keepdim=True)
        all_greatest, all_sums, targets = self.group.stack(torch.stack([greatest, sums, target])).unbind(1)
        top = all_greatest.amax(dim=0)
        total = (all_sums * (all_greatest - top).exp()).sum(dim=0)
        losses = (total.log() + (top - targets.sum(dim=0))).squeeze(1)
        if scale is None:
            return losses, None
        probabilities = logits.mul_((greatest - top).exp() / total * scale)
        return losses, probabilities.scatter_add_(1, rows, is_own.float() * -scale)
