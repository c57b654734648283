"""Letting one function take today's arguments or the released ones."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def released_form(**is_old_value: Callable[[Any], bool]) -> Callable[[Function], Callable[[Function], Function]]:
    """Turns an adapter, which takes today's function and then the old arguments, into a decorator for that function.

    The adapter gets the calls that do not fit today's parameters, and those in which a parameter named here has an old
    value.
    """
    return lambda adapter: functools.partial(_dispatching, adapter, is_old_value)


def _dispatching(adapter: Function, is_old_value: dict[str, Callable[[Any], bool]], today: Function) -> Function:
    new, old = inspect.signature(today), inspect.signature(functools.partial(adapter, today))

    @functools.wraps(today)
    def call(*arguments: Any, **given: Any) -> Any:
        if (bound := _bind(new, arguments, given)) is not None:
            is_old = any(name in bound and test(bound[name]) for name, test in is_old_value.items())
            return adapter(today, *arguments, **given) if is_old else today(*arguments, **given)
        if _bind(old, arguments, given) is not None:
            return adapter(today, *arguments, **given)
        # `dataclasses.replace` passes all of today's fields, beside the old ones that are to change.
        changes = {
            name: value for name, value in given.items() if name in old.parameters.keys() - new.parameters.keys()
        }
        if today.__name__ != "__init__" or len(arguments) != 1 or not changes:
            return today(*arguments, **given)  # its TypeError names today's parameters
        unchanged = object.__new__(type(arguments[0]))
        today(unchanged, **{name: value for name, value in given.items() if name not in changes})
        fields = {name: getattr(unchanged, name) for name in list(old.parameters)[1:]}
        return adapter(today, *arguments, **fields | changes)

    vars(call)["__signature__"] = old
    return call


def _bind(signature: inspect.Signature, arguments: tuple[Any, ...], given: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return signature.bind(*arguments, **given).arguments
    except TypeError:
        return None
