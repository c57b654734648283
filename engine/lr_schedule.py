"""The learning rate at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.general_util.text import counted

SIGNIFICANT_DECIMALS = 9
DECAY_PROPORTION = 0.1  # for wsd, if the settings give none

DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}
"""From the share of the decay that is done to the share of the way from the floor up to the peak."""


def steps_for(fractional_steps: float) -> int:
    """Rounds up, but not for a floating-point error: 0.07 x 100 is 7 steps, though it computes to a little more."""
    return math.ceil(round(fractional_steps, SIGNIFICANT_DECIMALS))


@dataclass(frozen=True)
class LRSchedule:
    """transformers' schedules as a function of the step alone, so that there is no state to restore."""

    shape: str  # of the decay
    peak: float
    warmup_steps: int
    total_steps: int
    floor: float = 0.0
    stable_steps: int = 0  # at the peak, between the warm-up and the decay
    first_rate: float = 0.0  # where the warm-up starts

    @classmethod
    def of(cls, config: Config, total_steps: int) -> "LRSchedule":
        warmup_steps = config.warmup_steps or steps_for(config.warmup_proportion * total_steps)
        peak, floor = config.learning_rate, config.min_learning_rate
        if config.lr_scheduler != "wsd":
            return cls(config.lr_scheduler, peak, warmup_steps, total_steps, floor)
        stable_steps = _stable_steps(config, max(0, total_steps - warmup_steps), total_steps)
        # Of transformers' schedules, only this one warms up from its floor.
        return cls(config.decay_shape, peak, warmup_steps, total_steps, floor, stable_steps, first_rate=floor)

    def rate(self, steps_done: int) -> float:
        if steps_done < self.warmup_steps:
            return self.first_rate + (self.peak - self.first_rate) * (steps_done / self.warmup_steps)
        start = self.warmup_steps + self.stable_steps
        progress = min(1, max(0, steps_done - start) / max(1, self.total_steps - start))
        return self.floor + (self.peak - self.floor) * DECAYS[self.shape](progress)


def _stable_steps(config: Config, after_warmup: int, total_steps: int) -> int:
    if config.decay_steps is None:
        proportion = DECAY_PROPORTION if config.decay_proportion is None else config.decay_proportion
        return max(0, after_warmup - steps_for(proportion * total_steps))
    if config.decay_steps > after_warmup:
        raise UserError(
            f"decay_steps={config.decay_steps} does not fit: the run has {counted(after_warmup, 'step')} after its "
            "warm-up. Lower it, or set decay_proportion instead."
        )
    return after_warmup - config.decay_steps
