"""Giving one module another `forward`. It keeps its class, its parameters and the hooks that a user has put on it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def replace_forward(module: nn.Module, forward: Callable[..., Any], **settings: Any) -> None:
    """The module then calls `forward(module, *inputs, **settings)`."""
    vars(module)["forward"] = partial(forward, module, **settings)


def modules_like(parent: nn.Module, kind: type[nn.Module]) -> list[Any]:
    """The modules under `parent` that compute just what `kind` does, subclasses included.

    One with a corrected weight does not.
    """
    return [
        module
        for module in parent.modules()
        if type(module).forward is kind.forward and "corrections" not in vars(module)
    ]
