"""Giving one module a faster `forward`. It keeps its class, its parameters and the hooks that a user has put on it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class _OwnForward(partial):
    """Tells a `forward` that was set here from one that a user has set."""


def replace_forward(module: nn.Module, forward: Callable[..., Any], **settings: Any) -> None:
    """The module then calls `forward(module, *inputs, **settings)`. A user's own `forward` on it stays."""
    if has_no_users_forward(module):
        vars(module)["forward"] = _OwnForward(forward, module, **settings)


def has_no_users_forward(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), _OwnForward | None)


def modules_like(parent: nn.Module, kind: type[nn.Module]) -> list[Any]:
    """The modules under `parent` that compute just what `kind` does, subclasses included.

    One with a corrected weight does not.
    """
    return [
        module
        for module in parent.modules()
        if type(module).forward is kind.forward and "corrections" not in vars(module)
    ]
