"""Checking settings against the schema, with one message that explains every mistake."""

import typing
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from pipetune.general_util.errors import UserError

from .interpolation import REMEDY
from .other_tools import FOREIGN_KEYS
from .overrides import UnknownKey, all_keys, forms, section_of, type_of
from .schema import Config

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


def validate(settings: dict[str, Any], unknown: Sequence[UnknownKey] = ()) -> Config:
    """`unknown` has the names that were left out of `settings`."""
    by_key: dict[str, list[Any]] = {}
    try:
        config = Config.model_validate(settings)
        if not unknown:
            return _check_sizes(config)
    except ValidationError as error:
        keys = set(all_keys())
        for problem in error.errors():
            location = [str(part) for part in problem["loc"]]
            while location and ".".join(location) not in keys:  # drop list indices and the names of union members
                location.pop()
            by_key.setdefault(".".join(location), []).append(problem)
    if unknown:
        by_key.pop("", None)  # A conflict among the other settings may only be an effect.
    lines = [*map(str, unknown), *(_explain(key, problems, settings) for key, problems in by_key.items())]
    if len(unknown) > 1 and any(each.key in FOREIGN_KEYS for each in unknown):
        lines.append("`pipetune migrate FILE` rewrites another tool's config in pipetune's keys.")
    raise UserError("\n".join(lines))


def _check_sizes(config: Config) -> Config:
    """Refuses sizes that would fill the host's memory before any other check saw them."""
    accumulated = config.micro_batch_rows * (config.gradient_accumulation_steps or 1)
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
    remedy = f" {REMEDY}" if isinstance(value, str) and value.startswith("${") else ""
    return f"{key} must be {_describe(type_of(key.split('.')))}, but is given as {_spell(value)}.{remedy}"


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
