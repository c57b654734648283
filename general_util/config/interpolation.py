"""Finding, escaping and resolving `${...}` in settings."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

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


def resolved(value: Any) -> Any:
    """A value of OmegaConf's as plain Python."""
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def escaped(value: Any) -> Any:
    """The value as OmegaConf must be given it, so that its texts stay as they are."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def unresolved_interpolations(settings: Mapping[str, Any]) -> list[str]:
    """In settings that Hydra has not composed: a message for each text that was surely meant to be interpolated.

    As a path, it would name one folder for all runs, and a new run would resume the last.
    """
    hooks = tuple(".".join([*path[:-1], ""]) for path, _ in leaves(settings) if path[-1] == "_target_")
    mistakes = []
    for path, value in leaves(settings):
        key = ".".join(path)
        if key.startswith(hooks):
            pattern = r"\$\{oc\.env:.*\}"  # Other text may be a template of the hook's own.
        elif f"{key}.".startswith(tuple(f"{each}." for each in _PATH_KEYS)):
            pattern = r"\$\{.*\}"
        else:
            continue
        if isinstance(value, str) and re.search(pattern, value):
            mistakes.append(f"{key} is {value!r}, and nothing is interpolated in these settings. {REMEDY}")
    return mistakes
