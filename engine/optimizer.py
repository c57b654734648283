"""The torch optimiser that DeepSpeed wraps, and its learning rate at each step."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from pipetune.general_util.config.schema import Config

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class LRSchedule:
    """transformers' schedules as a function of the step alone, so that there is no state to restore."""

    shape: str
    peak: float
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(cls, config: Config, total_steps: int) -> "LRSchedule":
        warmup_steps = config.warmup_steps or math.ceil(round(config.warmup_proportion * total_steps, 9))
        return cls(config.lr_scheduler, config.learning_rate, warmup_steps, total_steps)

    def rate(self, steps_done: int) -> float:
        if steps_done < self.warmup_steps:
            return self.peak * (steps_done / self.warmup_steps)
        if self.shape == "constant":
            return self.peak
        progress = min(1, (steps_done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return self.peak * (1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2)


def group_parameters(parameters: list[nn.Parameter], weight_decay: float) -> list[dict]:
    """Every stage gets the same groups, though some may be empty."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not weight_decay:
        return [{"params": trained, "weight_decay": 0.0}]
    return [
        {"params": [parameter for parameter in trained if parameter.dim() > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.dim() <= 1], "weight_decay": 0.0},
    ]


def build_optimizer(config: Config, groups: list[dict]) -> torch.optim.Optimizer:
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=config.learning_rate)
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    betas = (config.adam_betas[0], config.adam_betas[1])
    return kind(groups, lr=config.learning_rate, betas=betas, eps=config.adam_epsilon, fused=True)


def moment_names(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    return () if isinstance(optimizer, torch.optim.SGD) else MOMENTS


def create_moments(optimizer: torch.optim.Optimizer) -> None:
    """Adam would wait for its first step, but a checkpoint is loaded, and may be saved, before that."""
    if not moment_names(optimizer):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state[parameter] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                **{name: torch.zeros_like(parameter) for name in MOMENTS},
            }


def updates_made(optimizer: torch.optim.Optimizer) -> int:
    """Adam's own count, which its bias correction uses."""
    return max((int(state["step"]) for state in optimizer.state.values() if "step" in state), default=0)


def set_updates_made(optimizer: torch.optim.Optimizer, count: int) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(count)
