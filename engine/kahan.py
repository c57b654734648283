"""Adam with bf16 moments, and Kahan summation in place of fp32 masters.

An update at a usual rate is far below a bf16 weight's last bit, and would be rounded away. So each weight has a bf16
compensation, which holds what the rounding has lost. Their sum has 16 significant bits, and stands for the master.

Rounding to the nearest value would still stall the compensation under very small updates, and the second moment could
never decay by 0.001. So the state is rounded up or down by a threshold that changes with the step, and is right on
average. The thresholds are multiples of an irrational number, which spread more evenly than random ones. They depend on
the step alone, so neither the layout nor a resume changes a result.
"""

from typing import Any

import torch
from torch import Tensor

COMPENSATION = "compensation"
AT_ONCE = {"cpu": 2**16, "cuda": 2**24}  # numbers, which bounds the fp32 temporaries
STRIDES = {"exp_avg": 2**0.5, "exp_avg_sq": (5**0.5 - 1) / 2, COMPENSATION: 3**0.5}
LOW_BITS = 2**16  # what an fp32 number has beyond a bf16 one


class _Kahan:
    """Mixin for torch's Adam or AdamW, whose settings it takes."""

    param_groups: list[dict[str, Any]]
    state: Any
    main_gradients: dict[Tensor, Tensor]
    """The fp32 gradient of each parameter. Its `grad` would have to be rounded to bf16."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in group["params"]:
                state = self.state[weights]
                state["step"] += 1
                tensors = (weights, self.main_gradients[weights], *(state[name] for name in STRIDES))
                count = int(state["step"])
                for weight, gradient, *own in zip(
                    *(each.split(AT_ONCE[weights.device.type]) for each in tensors), strict=True
                ):
                    _update(group, count, weight, gradient, dict(zip(STRIDES, own, strict=True)))


class KahanAdam(_Kahan, torch.optim.Adam):
    pass


class KahanAdamW(_Kahan, torch.optim.AdamW):
    pass


def _update(group: dict[str, Any], step: int, weight: Tensor, gradient: Tensor, state: dict[str, Tensor]) -> None:
    (beta1, beta2), rate, decay = group["betas"], group["lr"], group["weight_decay"]
    master = weight.float().add_(state[COMPENSATION])
    if decay and group["decoupled_weight_decay"]:
        master.mul_(1 - rate * decay)
    elif decay:
        gradient = gradient.add(master, alpha=decay)
    first = state["exp_avg"].float().lerp_(gradient, 1 - beta1)
    second = state["exp_avg_sq"].float().mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    spread = second.sqrt().div_((1 - beta2**step) ** 0.5).add_(group["eps"])
    master.addcdiv_(first, spread, value=-rate / (1 - beta1**step))
    state["exp_avg"].copy_(_rounded(first, step, "exp_avg"))
    state["exp_avg_sq"].copy_(_rounded(second, step, "exp_avg_sq"))
    weight.copy_(master)
    master = _rounded(master.sub_(weight), step, COMPENSATION).add_(weight)
    # That may have reached the next weight's half. Splitting anew gives what a resume makes of the same master.
    weight.copy_(master)
    state[COMPENSATION].copy_(master.sub_(weight))


def _rounded(values: Tensor, step: int, name: str) -> Tensor:
    """In place: fp32 numbers that bf16 holds exactly."""
    values.view(torch.int32).add_(int(step * STRIDES[name] % 1 * LOW_BITS)).bitwise_and_(-LOW_BITS)
    return values
