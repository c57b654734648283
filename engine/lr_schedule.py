"""The learning rate at each step."""

import math
from dataclasses import dataclass

from pipetune.general_util.config.schema import Config

SIGNIFICANT_DECIMALS = 9


def steps_for(fractional_steps: float) -> int:
    """Rounds up, but not for a floating-point error: 0.07 x 100 is 7 steps, though it computes to a little more."""
    return math.ceil(round(fractional_steps, SIGNIFICANT_DECIMALS))


@dataclass(frozen=True)
class LRSchedule:
    """transformers' schedules as a function of the step alone, so that there is no state to restore."""

    shape: str
    peak: float
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(cls, config: Config, total_steps: int) -> "LRSchedule":
        warmup_steps = config.warmup_steps or steps_for(config.warmup_proportion * total_steps)
        return cls(config.lr_scheduler, config.learning_rate, warmup_steps, total_steps)

    def rate(self, steps_done: int) -> float:
        if steps_done < self.warmup_steps:
            return self.peak * (steps_done / self.warmup_steps)
        if self.shape == "constant":
            return self.peak
        progress = min(1, (steps_done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return self.peak * (1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2)
