"""Letting one function take today's arguments or the released ones."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def or_as_released(released: Function) -> Callable[[Function], Function]:
    """Makes a decorator of `released`, which takes today's function and then the released arguments.

    It gets the calls that do not fit today's parameters.
    """

    def decorate(today: Function) -> Function:
        signature, old = inspect.signature(today), inspect.signature(functools.partial(released, today))

        @functools.wraps(today)
        def call(*arguments: Any, **given: Any) -> Any:
            if _fits(signature, arguments, given):
                return today(*arguments, **given)
            fields = {name: value for name, value in given.items() if name in signature.parameters}
            if today.__name__ == "__init__" and _fits(signature, arguments, fields):
                # `dataclasses.replace` passes all of today's fields, beside the released one that is to change.
                today(*arguments, **fields)
                own = {name: getattr(arguments[0], name) for name in list(old.parameters)[1:]}
                given = own | {name: value for name, value in given.items() if name not in fields}
            elif not _fits(old, arguments, given):
                return today(*arguments, **given)  # its TypeError names today's parameters
            return released(today, *arguments, **given)

        vars(call)["__signature__"] = old
        return call

    return decorate


def as_released(released: Function) -> Callable[[Function], Function]:
    """Like `or_as_released`, for parameters that only their values tell apart. `released` gets all calls."""

    def decorate(today: Function) -> Function:
        @functools.wraps(today)
        def call(*arguments: Any, **given: Any) -> Any:
            return released(today, *arguments, **given)

        vars(call)["__signature__"] = inspect.signature(functools.partial(released, today))
        return call

    return decorate


def _fits(signature: inspect.Signature, arguments: tuple[Any, ...], given: dict[str, Any]) -> bool:
    try:
        signature.bind(*arguments, **given)
    except TypeError:
        return False
    return True
