"""The public modules, functions, classes and methods of the installed pipetune, with their parameters.

At a release, `python tests/support/public_names.py > tests/released/COMMIT.json` freezes them.
"""

import importlib
import inspect
import json
import pkgutil

MARKS = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
    inspect.Parameter.KEYWORD_ONLY: ":",
}


def parameters_of(value):
    """`name`, `name=` with a default, `:name` by keyword only, `*name` and `**name`. None for what is not called."""
    if isinstance(value, staticmethod | classmethod):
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
        value = inspect.getattr_static(value, name) if inspect.isclass(value) else getattr(value, name)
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


def snapshot():
    folders = ["launch", "engine", "checkpoint", "models", "data", "general_util"]
    modules = ["pipetune.trainer_pipe"]
    for package in (f"pipetune.{folder}" for folder in folders):
        modules += [
            found.name for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        ]
    return {module: {path: parameters_of(resolve(module, path)) for path in names_in(module)} for module in modules}


if __name__ == "__main__":
    print(json.dumps(snapshot(), indent=1, sort_keys=True))
