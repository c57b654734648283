"""The loss of direct preference optimisation (Rafailov et al., 2023), on the same chunked head.

A micro-batch's sequences are its pairs in turn: a chosen one, then its rejected one.
"""

import torch
from torch import Tensor, nn

from pipetune.models.chunked_head import HeadLoss, Targets
from pipetune.models.kernels.deferred_wgrad import WeightGradients


class PreferenceLoss(HeadLoss):
    figures = ("loss", "reward_accuracy", "reward_margin")

    def __init__(self, beta: float, cap: float | None = None) -> None:
        super().__init__(None, cap)
        self.beta = beta
        self.noted: list[Tensor] = []  # the sums of each micro-batch that has been trained on

    def on(self, outputs: tuple[Tensor, Tensor], targets: Targets, gradients: WeightGradients | None = None) -> Tensor:
        """A token's weight depends on its whole pair, so the logits are made twice: for that, and for the gradient."""
        assert targets.sequences is not None
        margins = self._margins(outputs, targets)
        sums = _sums(margins)
        self.noted.append(sums)
        pulls = self.beta * torch.sigmoid(-margins)
        weights = torch.stack([pulls, -pulls], dim=1).flatten()[targets.sequences].float()
        stand_in = self.weighted(outputs, targets, gradients, weights)
        return (stand_in - stand_in.detach() + sums[0].float()) * self.factor

    def score(self, outputs: tuple[Tensor, Tensor], targets: Targets) -> Tensor:
        return _sums(self._margins(outputs, targets))

    @torch.no_grad()
    def log_probabilities(self, outputs: tuple[Tensor, Tensor], targets: Targets) -> Tensor:
        """Of each pair's two replies, in fp64: a margin is a small difference of these large sums."""
        assert targets.sequences is not None and targets.reference is not None
        sums = torch.zeros_like(targets.reference).flatten()
        for chunk, logits in self.chunks_of_logits(outputs, targets):
            losses = nn.functional.cross_entropy(logits, targets.labels[chunk], reduction="none")
            sums.index_add_(0, targets.sequences[chunk], losses.double(), alpha=-1)
        return sums.view(-1, 2)

    def _margins(self, outputs: tuple[Tensor, Tensor], targets: Targets) -> Tensor:
        assert targets.reference is not None
        rewards = self.beta * (self.log_probabilities(outputs, targets) - targets.reference)
        return rewards[:, 0] - rewards[:, 1]


def _sums(margins: Tensor) -> Tensor:
    return torch.stack([-nn.functional.logsigmoid(margins), (margins > 0).double(), margins]).sum(dim=1)
