"""The public modules, functions, classes, methods and constants of the installed pipetune, with their parameters.

At a release, `python tests/support/public_names.py tests/released/COMMIT.json` freezes them.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

MARKS = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
    inspect.Parameter.KEYWORD_ONLY: ":",
}


def parameters_of(value):
    """`name`, `name=` with a default, `:name` by keyword only, `*name` and `**name`. None for what is not called."""
    if inspect.ismethod(value):
        value = value.__func__
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return " ".join(
        f"{MARKS.get(one.kind, '')}{one.name}{'' if one.default is one.empty else '='}" for one in parameters
    )


def resolve(module, path):
    value = importlib.import_module(module)
    for name in path.split("."):
        if name in getattr(value, "__dataclass_fields__", ()) and not hasattr(value, name):
            return None  # a field reads like a property, but only instances have it
        value = getattr(value, name)
    return value


def names_in(module):
    for name, value in vars(importlib.import_module(module)).items():
        if name.startswith("_") or not callable(value) or getattr(value, "__module__", None) != module:
            continue
        yield name
        for member, inner in vars(value).items() if inspect.isclass(value) else ():
            is_method = inspect.isroutine(inner) or isinstance(inner, property)
            if is_method and not member.startswith("_"):
                yield f"{name}.{member}"


def constants_in(module):
    """The upper-case names that the module itself assigns."""
    for node in ast.parse(Path(importlib.import_module(module).__file__).read_text()).body:
        for target in node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]:
            names = (each.id for each in ast.walk(target) if isinstance(each, ast.Name)) if target else ()
            yield from (name for name in names if name.isupper() and name[0] != "_" and len(name) > 1)


def snapshot():
    folders = ["commands", "launch", "engine", "checkpoint", "models", "data", "general_util"]
    modules = ["pipetune.trainer_pipe"]
    for package in (f"pipetune.{folder}" for folder in folders):
        modules += [
            found.name for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        ]
    return {
        module: dict.fromkeys(constants_in(module))
        | {path: parameters_of(resolve(module, path)) for path in names_in(module)}
        for module in modules
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(snapshot(), indent=1, sort_keys=True) + "\n")  # DeepSpeed logs to stdout
