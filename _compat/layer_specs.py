"""The released ways to build a layer, in which loading and fusing were calls of their own."""

import inspect
from collections.abc import Sequence
from typing import Any

from .arguments import Function, as_released


@as_released
def layer_spec(init: Function, self: Any, layer: int, fill: Function, typename: type, *arguments: Any) -> None:
    """A released `fill` takes only the module, and leaves the changes to the spec."""

    def complete(module: Any, changes: Sequence[Function] = ()) -> Any:
        fill(module)
        for change in changes:
            changed = change(module)
            module = module if changed is None else changed
        return module

    init(self, layer, fill if "changes" in inspect.signature(fill).parameters else complete, typename, *arguments)


def fuse(self: Any, layer: Any) -> None:
    """Building a layer has fused it."""


compiled = property(lambda block: block.decoder._compiled_call_impl is not None)
