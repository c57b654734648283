"""What is known of each objective without torch: its examples, its metrics, and the settings that it refuses.

The losses are in engine/objectives, under the same names.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

SIMPO_GAMMA = 0.5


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
    scored_prompts: float = 0.0
    """The share of the unsupervised tokens that the loss needs logits for all the same."""


def _sft_conflict(config: Any) -> str | None:
    dpo = config.dpo
    given = {"dpo.reference": dpo.reference, "dpo.loss": dpo.loss != "sigmoid", "dpo.gamma": dpo.gamma != SIMPO_GAMMA}
    return next((f"{key} needs objective=dpo" for key, value in given.items() if value), None)


def _dpo_conflict(config: Any) -> str | None:
    dpo = config.dpo
    if dpo.reference and dpo.loss in ("simpo", "orpo"):
        return f"dpo.loss={dpo.loss} has no reference model: remove dpo.reference"
    if dpo.gamma != SIMPO_GAMMA and dpo.loss != "simpo":
        return "dpo.gamma needs dpo.loss=simpo"
    given = {
        "pp_loss_fn": config.pp_loss_fn,
        "collator": config.collator,
        "columns.completion": config.columns.completion,
        "train_on=all": config.train_on == "all",
    }
    key = next((key for key, value in given.items() if value), None)
    return key and f"objective=dpo compares whole chosen and rejected replies: remove {key}"


_SFT = ObjectiveRules(
    paired=False,
    eval_metrics=("loss", "ppl", "accuracy"),
    progress_metrics={},
    logit_passes=1,
    conflict=_sft_conflict,
)
_DPO = ObjectiveRules(
    paired=True,
    eval_metrics=("loss", "reward_accuracy", "reward_margin"),
    progress_metrics={"reward_margin": "margin {:.3f}", "reward_accuracy": "accuracy {:.0%}"},
    logit_passes=2,
    conflict=_dpo_conflict,
)
# ORPO also learns the chosen side's prompt, which is one of a pair's two.
_ORPO = replace(_DPO, eval_metrics=(*_DPO.eval_metrics, "nll_loss"), scored_prompts=0.5)

OBJECTIVE_RULES: dict[str, Callable[[Any], ObjectiveRules]] = {
    "sft": lambda config: _SFT,
    "dpo": lambda config: _ORPO if config.dpo.loss == "orpo" else _DPO,
}
"""By the value of `objective`: given the config, its rules."""
