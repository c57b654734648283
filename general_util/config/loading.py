"""Building a Config: the defaults, then a YAML file, then key=value overrides."""

import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from pydantic import ValidationError

from pipetune.general_util.errors import UserError
from pipetune.general_util.package import ROOT

from .overrides import Key, all_keys, forms, parse_override, section_of, type_of
from .schema import Config
from .yaml_file import read_settings, settings_as_yaml

DEFAULTS_FILE = ROOT / "conf" / "config.yaml"
RECIPES = DEFAULTS_FILE.parent / "recipes"
ConfigSource = Config | str | os.PathLike[str] | None
"""A Config, a YAML file or a recipe's name."""

MAX_BATCH_ROWS, MAX_LORA_RANK = 100_000, 8192
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_LIMITS = {
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "finite_number": "must be finite",
    "too_short": "needs at least {min_length} items",
    "too_long": "takes at most {max_length} items",
    "string_too_short": "cannot be empty (null unsets a key)",
    "string_unicode": "must be valid UTF-8",
}


def load_config(overrides: Sequence[str] = (), file: str | None = None) -> Config:
    settings = _defaults()
    if file is not None:
        for name, value in read_settings(find_config_file(file)).items():
            _assign(settings, name.split("."), value)
    for override in overrides:
        _assign(settings, *parse_override(override))
    return _validate(settings)


def config_from(**values: Any) -> Config:
    """A Config of the defaults with these Python values applied."""
    settings = _defaults()
    for name, value in values.items():
        _assign(settings, name.split("."), _plain(value))
    return _validate(settings)


def resolve_config(config: ConfigSource, settings: Mapping[str, Any]) -> Config:
    """The Config of a call from Python: `config`, with the keyword arguments `settings` applied."""
    if not isinstance(config, Config):
        config = load_config(file=None if config is None else os.fspath(config))
    return config_from(**config.model_dump() | dict(settings))


def config_as_yaml(config: Config) -> str:
    return settings_as_yaml(config.model_dump())


def find_config_file(name: str) -> Path:
    """The config file at this path or, if there is none, the recipe of this name."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not path.is_dir():
        return path
    recipes = {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
    if recipe := recipes.get(name.removesuffix(".yaml")):
        return recipe
    known = f" The recipes are {', '.join(recipes)}." if recipes else ""
    raise UserError(f"--config {name} is neither a file nor a recipe.{known}")


def _defaults() -> dict[str, Any]:
    # Users' values never enter OmegaConf, which would expand ${...} and read ??? as missing.
    return typing.cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(DEFAULTS_FILE), resolve=True))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _assign(settings: dict[str, Any], key: Key, value: Any) -> None:
    """Sets one key. A section such as `wandb` keeps the keys that the value leaves out; other values are replaced."""
    if section_of(type_of(key)) and isinstance(value, dict):
        for name, item in value.items():
            _assign(settings, [*key, str(name)], item)
        return
    holder: Any = settings
    for depth, name in enumerate(key):
        slot: int | str = name
        if isinstance(holder, list) and name.isdecimal() and int(name) < len(holder):
            slot = int(name)
        elif not isinstance(holder, dict):
            raise UserError(f"{'.'.join(key)} cannot be set, because {'.'.join(key[:depth])} is {holder!r}.")
        if depth == len(key) - 1:
            holder[slot] = value
        else:
            if isinstance(holder, dict) and holder.get(slot) is None:
                holder[slot] = {}
            holder = holder[slot]


def _validate(settings: dict[str, Any]) -> Config:
    try:
        return _check_sizes(Config.model_validate(settings))
    except ValidationError as error:
        keys = set(all_keys())
        by_key: dict[str, list[Any]] = {}
        for problem in error.errors():
            location = [str(part) for part in problem["loc"]]
            while location and ".".join(location) not in keys:  # drop list indices and the names of union members
                location.pop()
            by_key.setdefault(".".join(location), []).append(problem)
        raise UserError("\n".join(_explain(key, problems, settings) for key, problems in by_key.items())) from None


def _check_sizes(config: Config) -> Config:
    """Refuses sizes that would fill the host's memory before any other check saw them."""
    accumulated = config.per_gpu_train_batch_size * (config.gradient_accumulation_steps or 1)
    batches = {
        f"global_batch_size={config.global_batch_size}": config.global_batch_size or 0,
        f"gradient_accumulation_steps x per_gpu_train_batch_size = {accumulated}": accumulated,
    }
    for setting, rows in batches.items():
        if rows > MAX_BATCH_ROWS:
            raise UserError(
                f"{setting} is more than {MAX_BATCH_ROWS:,}. A batch counts rows of max_seq_length tokens: for "
                f"{rows:,} tokens a step, set global_batch_size={-(-rows // config.max_seq_length)}."
            )
    if config.lora.rank > MAX_LORA_RANK:
        raise UserError(f"lora.rank={config.lora.rank} is more than {MAX_LORA_RANK:,}. Usual ranks are 8 to 256.")
    return config


def _explain(key: str, problems: list[Any], settings: dict[str, Any]) -> str:
    if not key:
        return problems[0]["msg"].removeprefix("Value error, ") + "."
    value: Any = settings
    for name in key.split("."):
        value = value[name]
    for problem in problems:
        if limit := _LIMITS.get(problem["type"]):
            subject = key if problem["input"] == value else f"Each item of {key}"
            return f"{subject} {limit.format(**problem.get('ctx', {}))}, but is given as {value!r}."
        if problem["type"] == "missing":
            return f"{key} is not set."
    return f"{key} must be {_describe(type_of(key.split('.')))}, but is given as {_spell(value)}."


def _spell(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)


def _describe(annotation: Any) -> str:
    choices: list[str] = []
    for form in forms(annotation):
        origin, arguments = typing.get_origin(form), typing.get_args(form)
        if origin is typing.Literal:
            choices += map(str, arguments)
        elif origin is list:
            choices.append(f"a list [...] in which each item is {_describe(arguments[0])}")
        elif section := section_of(form):
            choices.append(f"a mapping with the keys {', '.join(section.model_fields)}")
        else:
            choices.append("a mapping {key:value}" if origin is dict else _TYPE_NAMES[form])
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))
