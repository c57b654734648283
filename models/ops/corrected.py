"""Modules that compute with a corrected weight: an fp32 router in a 16-bit run, or a router with LoRA.

DeepSpeed casts every parameter to the run's 16 bits. A weight that transformers keeps in fp32 therefore has a residual
beside it: what the rounding took from its master. Their sum is exact in fp32.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .forwards import replace_forward

Correction = Callable[[Tensor], Tensor]


def correct_weight(module: nn.Module, attribute: str, correction: Correction) -> None:
    """While the module runs, `attribute` is `correction` of what it was."""
    vars(module).setdefault("corrections", []).append((attribute, correction))
    replace_forward(module, _forward)


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        for attribute, correction in module.corrections:  # An instance's attribute hides its parameter of that name.
            vars(module)[attribute] = correction(getattr(module, attribute))
        return type(module).forward(module, *arguments, **keywords)
    finally:
        for attribute, _ in module.corrections:
            vars(module).pop(attribute, None)
