"""The loss of direct preference optimisation (Rafailov et al., 2023), on the same chunked head.

A micro-batch's sequences are its pairs in turn: a chosen one, then its rejected one.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pipetune.general_util.errors import UserError
from pipetune.models.chunked_head import HeadLoss, Targets
from pipetune.models.kernels.deferred_wgrad import WeightGradients

# The names of the extra tensors.
REFERENCE_SCORES = "reference"
"""[pairs, 2]: the log-probabilities of the chosen and the rejected reply under the reference model, in fp64."""
SEQUENCE_IDS = "sequence_ids"
"""[targets]: to which of the micro-batch's sequences each target belongs."""
REPLY_LENGTHS = "reply_lengths"
"""[sequences]: how many targets each sequence has."""


class PreferenceLoss(HeadLoss):
    metric_names = ("loss", "reward_accuracy", "reward_margin")
    logs_step_metrics = True

    def __init__(self, beta: float, cap: float | None = None) -> None:
        super().__init__(None, cap)
        self.beta = beta

    def targets(self, labels: Tensor, positions: Tensor, extras: Mapping[str, Tensor]) -> Targets:
        plain, starts = Targets.of(labels), positions == 0
        sequence_ids = starts.cumsum(0)[plain.places] - 1
        lengths = sequence_ids.bincount(minlength=int(starts.sum()))
        return plain._replace(extras={**extras, SEQUENCE_IDS: sequence_ids, REPLY_LENGTHS: lengths})

    def __call__(self, outputs: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
        raise UserError("eval_batch gives the loss only labels, and objective=dpo needs pairs. Set eval_file instead.")

    def on(self, outputs: tuple[Tensor, Tensor], targets: Targets, gradients: WeightGradients | None = None) -> Tensor:
        """The logits are computed twice, because a token's weight in the gradient depends on its whole pair."""
        margins = self._margins(outputs, targets)
        sums = _sums(margins)
        self.step_sums.append(sums)
        slopes = self.beta * torch.sigmoid(-margins)
        weights = torch.stack([slopes, -slopes], dim=1).flatten()[targets.extras[SEQUENCE_IDS]].float()
        surrogate = self.weighted(outputs, targets, gradients, weights)
        # The result has the surrogate's gradient, and the true loss's value.
        return (surrogate - surrogate.detach() + sums[0].float()) * self.factor

    def score(self, outputs: tuple[Tensor, Tensor], targets: Targets) -> Tensor:
        return _sums(self._margins(outputs, targets))

    @torch.no_grad()
    def log_probabilities(self, outputs: tuple[Tensor, Tensor], targets: Targets) -> Tensor:
        """[pairs, 2]: each reply's log-probability, in fp64, since a margin is a small difference of large sums."""
        sums = torch.zeros_like(targets.extras[REPLY_LENGTHS], dtype=torch.float64)
        for chunk, logits in self.chunks_of_logits(outputs, targets):
            losses = nn.functional.cross_entropy(logits, targets.labels[chunk], reduction="none")
            sums.index_add_(0, targets.extras[SEQUENCE_IDS][chunk], losses.double(), alpha=-1)
        return sums.view(-1, 2)

    def _margins(self, outputs: tuple[Tensor, Tensor], targets: Targets) -> Tensor:
        rewards = self.beta * (self.log_probabilities(outputs, targets) - targets.extras[REFERENCE_SCORES])
        return rewards[:, 0] - rewards[:, 1]


def _sums(margins: Tensor) -> Tensor:
    """The sums over the pairs, in the order of `metric_names`."""
    return torch.stack([-nn.functional.logsigmoid(margins), (margins > 0).double(), margins]).sum(dim=1)
