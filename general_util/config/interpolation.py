"""Finding `${...}` in settings without resolving it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .overrides import is_setting, nearest_key

REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?:select|dict\.keys|dict\.values):\s*)?(\.*)([\w.-]*)(?![\w.-]*:)")
"""The start of a reference to another key. Its groups are the dots of a relative one, and the path."""

REMEDY = "To have Hydra resolve it, add the line `defaults: [_self_]` to the --config file, or use -cp and -cn."
_PATH_KEYS = (
    *("output_dir", "aws_output_bucket", "resume", "cache_dir", "model_name_or_path", "train_file", "eval_file"),
    *("lora.base", "dpo.reference", "ds_cfg"),
)


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each scalar or empty container within a value, with the keys and indices that lead to it."""
    if isinstance(value, Mapping | list) and value:
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*path, str(name)))
    elif path:
        yield path, value


def references(settings: Mapping[str, Any]) -> set[str]:
    """The dotted keys that interpolations read. Of `${sizes.${model}}`, those are `sizes` and `model`."""
    found = set()
    for path, value in leaves(settings):
        for dots, name in REFERENCE.findall(value) if isinstance(value, str) else ():
            found.add(".".join([*path[: -len(dots)], name]).strip("."))
    return found - {""}


def unread_keys(settings: Mapping[str, Any]) -> list[str]:
    """The keys that are neither settings nor variables of the user's, which an interpolation reads.

    A key is no variable if it stands for a setting that is not given: `lr` beside `exp_name: run-${lr}` would be lost.
    """
    read, unread = references(settings), dict[str, None]()
    given = {".".join(path[:depth]) for path, _ in leaves(settings) for depth in range(1, len(path) + 1)}
    for path, _ in leaves(settings):
        prefixes = [".".join(path[:depth]) for depth in range(1, len(path) + 1)]
        first = next((key for key in prefixes if not is_setting(key.split("."))), None)
        if first is None:
            continue
        if not any(key == first or key.startswith(f"{first}.") for key in read):
            unread[first] = None
        elif not read.intersection(prefixes):
            unread[prefixes[-1]] = None
        elif first == prefixes[-1] and nearest_key(first, closeness=0.85) not in {None, *given}:
            unread[first] = None
    return list(unread)


def escaped(value: Any) -> Any:
    """The value as OmegaConf must be given it, so that its texts stay as they are."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def literal_path_warnings(settings: Mapping[str, Any]) -> list[str]:
    """A warning for each path that looks like an interpolation, in settings that Hydra has not composed."""
    warnings = []
    for path, value in leaves(settings):
        key = ".".join(path)
        if (
            isinstance(value, str)
            and re.search(r"\$\{.*\}", value)
            and f"{key}.".startswith(tuple(f"{k}." for k in _PATH_KEYS))
        ):
            risk = (
                ", so all runs with these settings share it, and a new one RESUMES the last"
                if key in _PATH_KEYS[:2]
                else ""
            )
            warnings.append(f"{key} is {value!r}, and NOTHING IN IT IS INTERPOLATED: that is its name{risk}. {REMEDY}")
    return warnings
