"""The released ways to build a layer, in which loading and fusing were calls of their own."""

import inspect
from collections.abc import Sequence
from typing import Any

from .arguments import Function, released_form


@released_form(complete=lambda fill: "changes" not in inspect.signature(fill).parameters)
def layer_spec(init: Function, self: Any, layer: int, fill: Function, typename: type, *arguments: Any) -> None:
    """A released `fill` takes only the module, and leaves the changes to the spec."""

    def complete(module: Any, changes: Sequence[Function] = ()) -> Any:
        fill(module)
        for change in changes:
            changed = change(module)
            module = module if changed is None else changed
        return module

    init(self, layer, complete, typename, *arguments)


def fuse(self: Any, layer: Any) -> None:
    """Building a layer has fused it."""


compiled = property(lambda block: block.decoder._compiled_call_impl is not None)
