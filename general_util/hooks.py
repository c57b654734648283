"""Loading users' own code, which the config names by `_target_`."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from hydra.utils import get_object

from pipetune.general_util.config.schema import Hook

from .errors import UserError


def load_hook(key: str, hook: Hook) -> Callable[..., Any]:
    """Imports a hook, and binds the mapping's other keys: a class becomes an instance, and a function a partial."""
    arguments = dict(hook)
    name = arguments.pop("_target_", None)
    if not isinstance(name, str):
        raise UserError(f"{key} needs a _target_, such as {key}._target_=my_module.my_function")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        target = get_object(name)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise UserError(f"{key}: cannot import {name} from the current folder or PYTHONPATH: {cause}") from error
    if not callable(target):
        raise UserError(f"{key}: {name} is neither a function nor a class")
    signature = inspect.signature(target)
    try:
        (signature.bind if inspect.isclass(target) else signature.bind_partial)(**arguments)
    except TypeError as error:
        raise UserError(f"{key}: the arguments do not fit {name}{signature}: {error}") from error
    loaded: Any = target(**arguments) if inspect.isclass(target) else functools.partial(target, **arguments)
    return loaded
