"""What is known of each objective without torch: its examples, its metrics, and the settings that it refuses.

The losses are in engine/objectives, under the same names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ObjectiveRules:
    paired: bool
    """Whether an example is a chosen and a rejected sequence. Otherwise it is one sequence."""
    eval_metrics: tuple[str, ...]
    """What an evaluation measures without generating."""
    progress_metrics: dict[str, str]
    """A step's metrics that the progress line shows beside the loss, each with its format."""
    logit_passes: int
    """How often a training step computes the logits."""
    conflict: Callable[[Any], str | None]
    """Given the config, the message that refuses its other settings, if one does."""


def _sft_conflict(config: Any) -> str | None:
    return "dpo.reference needs objective=dpo" if config.dpo.reference else None


def _dpo_conflict(config: Any) -> str | None:
    given = {
        "pp_loss_fn": config.pp_loss_fn,
        "collator": config.collator,
        "columns.completion": config.columns.completion,
        "train_on=all": config.train_on == "all",
    }
    key = next((key for key, value in given.items() if value), None)
    return key and f"objective=dpo compares whole chosen and rejected replies: remove {key}"


OBJECTIVE_RULES = {
    "sft": ObjectiveRules(
        paired=False,
        eval_metrics=("loss", "ppl", "accuracy"),
        progress_metrics={},
        logit_passes=1,
        conflict=_sft_conflict,
    ),
    "dpo": ObjectiveRules(
        paired=True,
        eval_metrics=("loss", "reward_accuracy", "reward_margin"),
        progress_metrics={"reward_margin": "margin {:.3f}", "reward_accuracy": "accuracy {:.0%}"},
        logit_passes=2,
        conflict=_dpo_conflict,
    ),
}
