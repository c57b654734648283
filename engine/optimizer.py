"""The torch optimisers that DeepSpeed wraps, and their state."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipetune.engine.ds_internals import whole_shape
from pipetune.engine.kahan import COMPENSATION, KahanAdam, KahanAdamW
from pipetune.general_util.config.schema import Config
from pipetune.models.kernels.matmul import ALIGNMENT

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class OptimizerSpec:
    """All that the engine, the checkpoints and the planner know of an optimiser."""

    torch_class: type
    options: Callable[[Config], dict[str, Any]]  # its keyword arguments, beside the learning rate
    moments: tuple[str, ...] = ()  # its state for each parameter: tensors of that shape, saved under these names
    moment_dtype: torch.dtype = torch.float32
    has_masters: bool = True  # Otherwise a compensation, of the moments' dtype, lies beside each 16-bit weight.

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.moments if self.has_masters else (*self.moments, COMPENSATION)

    @property
    def bytes_under_zero(self) -> int:
        """What ZeRO divides of a parameter: its moments, and its master or compensation."""
        return self.state_bytes + (torch.float32 if self.has_masters else self.moment_dtype).itemsize

    @property
    def state_bytes(self) -> int:
        """The bytes of its moments, for each parameter."""
        return len(self.moments) * self.moment_dtype.itemsize

    def build(self, config: Config, groups: list[dict]) -> torch.optim.Optimizer:
        return self.torch_class(groups, lr=config.learning_rate, **self.options(config))


def _adam_options(config: Config) -> dict[str, Any]:
    return {"betas": tuple(config.adam_betas), "eps": config.adam_epsilon, "fused": True}


OPTIMIZERS = {
    "adamw": OptimizerSpec(torch.optim.AdamW, _adam_options, ADAM_MOMENTS),
    "adam": OptimizerSpec(torch.optim.Adam, _adam_options, ADAM_MOMENTS),
    "sgd": OptimizerSpec(torch.optim.SGD, lambda config: {}),
}
"""By the value of the `optimizer` setting, which a checkpoint records."""


def _kahan(name: str, torch_class: type) -> OptimizerSpec:
    def options(config: Config) -> dict[str, Any]:
        return _adam_options(config) | {"fused": False}

    return replace(
        OPTIMIZERS[name], torch_class=torch_class, options=options, moment_dtype=torch.bfloat16, has_masters=False
    )


IN_BF16 = {"adamw": _kahan("adamw", KahanAdamW), "adam": _kahan("adam", KahanAdam)}
"""The same under `optimizer_precision=bf16`. Their checkpoints are those of the others."""


def optimizer_spec(config: Config) -> OptimizerSpec:
    return (IN_BF16 if config.optimizer_precision == "bf16" else OPTIMIZERS)[config.optimizer]


def spec_of(optimizer: torch.optim.Optimizer) -> OptimizerSpec:
    in_bf16 = (spec for spec in IN_BF16.values() if isinstance(optimizer, spec.torch_class))
    return next(in_bf16, OPTIMIZERS[name_of(optimizer)])


def name_of(optimizer: torch.optim.Optimizer) -> str:
    """The optimiser's key in `OPTIMIZERS`. A class of the caller's own has to keep Adam's state."""
    return next((name for name, spec in OPTIMIZERS.items() if isinstance(optimizer, spec.torch_class)), "adam")


def group_parameters(
    parameters: list[nn.Parameter], weight_decay: float, spared: Container[Tensor] = frozenset()
) -> list[dict]:
    """Only matrices get weight decay, unless `spared`. Every stage has the same groups, even empty ones."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    # ZeRO lays them end to end. Odd sizes come last: kernels refuse an unaligned matrix, or slow down.
    trained.sort(key=lambda parameter: whole_shape(parameter).numel() % ALIGNMENT != 0)
    if not weight_decay:
        return [{"params": trained, "weight_decay": 0.0}]
    decayed = {parameter for parameter in trained if len(whole_shape(parameter)) > 1 and parameter not in spared}
    return [
        {"params": [parameter for parameter in trained if parameter in decayed], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter not in decayed], "weight_decay": 0.0},
    ]


def moment_names(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    return OPTIMIZERS[name_of(optimizer)].moments


def create_moments(optimizer: torch.optim.Optimizer, parameters: list[Tensor] | None = None) -> None:
    """Creates the state as zeros. torch would wait for the first step, but a checkpoint is loaded before that."""
    spec = spec_of(optimizer)
    if not spec.moments:
        return
    for parameter in parameters or [each for group in optimizer.param_groups for each in group["params"]]:
        optimizer.state[parameter] = {
            "step": torch.zeros((), dtype=torch.float32, device=parameter.device if spec.has_masters else "cpu"),
            **{name: torch.zeros_like(parameter, dtype=spec.moment_dtype) for name in spec.state_names},
        }


def updates_made(optimizer: torch.optim.Optimizer) -> int:
    """Adam's step count, which its bias correction uses."""
    return max((int(state["step"]) for state in optimizer.state.values() if "step" in state), default=0)


def set_updates_made(optimizer: torch.optim.Optimizer, count: int) -> None:
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].fill_(count)
