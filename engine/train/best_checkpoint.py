"""Which evaluation of a run is the best so far."""

import math

from pipetune.checkpoint.format.file_names import checkpoint_name
from pipetune.engine.objectives.sft import perplexity
from pipetune.engine.run_state import Best
from pipetune.general_util.config.schema import Config


class BestTracker:
    def __init__(self, config: Config, basis: str) -> None:
        self.metric, self._basis = config.best_metric, basis
        lower_is_better = self.metric.endswith(("_loss", "_ppl"))
        direction = config.best_direction
        self._sign = -1 if direction == "min" or (direction == "auto" and lower_is_better) else 1

    def can_compare(self, best: Best) -> bool:
        """False if a resumed run has another metric, or other data to evaluate on."""
        return best.basis in (None, self._basis) and self.metric in _metrics_of(best)

    def describe(self, best: Best) -> str:
        return f"The best is {checkpoint_name(best.step)}, with {self.metric} {_metrics_of(best)[self.metric]:.4f}"

    def after(self, best: Best | None, step: int, metrics: dict[str, float]) -> Best | None:
        """The best evaluation, once this one is counted. On a tie the earlier one stays."""
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        if self.metric not in finite or "eval_loss" not in finite:
            return best
        rival = _metrics_of(best)[self.metric] if best and self.can_compare(best) else None
        if rival is not None and self._sign * (finite[self.metric] - rival) <= 0:
            return best
        return Best(step, finite["eval_loss"], finite, self._basis)


def _metrics_of(best: Best) -> dict[str, float]:
    """An older checkpoint records only the loss."""
    return best.metrics or {"eval_loss": best.eval_loss, "eval_ppl": perplexity(best.eval_loss)}
