"""The `pipetune train` command that a plan recommends."""

import argparse
import json
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipetune.general_util.config.loading import ConfigSource
    from pipetune.general_util.config.schema import Config, Section

NEEDED = {"train_file": "FILE", "output_dir": "FOLDER"}
HOSTFILE = "HOSTFILE"


@dataclass(frozen=True)
class Arguments:
    """The user's own settings, as words of a command line."""

    options: tuple[str, ...] = ()  # those that name a file of settings
    overrides: tuple[str, ...] = ()  # key=value


@dataclass(frozen=True)
class TrainCommand:
    ranks: int
    hosts: int
    given: Arguments
    unset: tuple[str, ...]  # the keys of NEEDED that the user has yet to give

    @property
    def placeholders(self) -> list[str]:
        """The words that the user must replace."""
        return [*([HOSTFILE] if self.hosts > 1 else []), *(NEEDED[key] for key in self.unset)]

    def with_settings(self, settings: Mapping[str, Any]) -> str:
        where = ["--hostfile", HOSTFILE] if self.hosts > 1 else ["--nproc", str(self.ranks)]
        added = {**settings, **{key: NEEDED[key] for key in self.unset}}
        kept = [each for each in self.given.overrides if each.partition("=")[0].lstrip("+") not in added]
        words = [*where, *self.given.options, *kept, *(_override(key, value) for key, value in added.items())]
        return shlex.join(["pipetune", "train", *words])


def unset_keys(config: "Config") -> tuple[str, ...]:
    provided = {"train_file"} if config.read_tensor_train else set()
    return tuple(key for key in NEEDED if getattr(config, key) is None and key not in provided)


def arguments_of_command_line(arguments: argparse.Namespace) -> Arguments:
    files = {
        "--config": arguments.config,
        "-cp": arguments.config_path,
        "-cn": arguments.config_name,
        "-cd": arguments.config_dir,
    }
    options = [word for flag, name in files.items() if name for word in _option(flag, name)]
    return Arguments(tuple(options), tuple(arguments.settings))


def arguments_of_call(source: "ConfigSource", settings: Mapping[str, Any], resolved: "Config") -> Arguments:
    """The words that give `resolved`. A file is named and not spelt out, since it may hold secrets."""
    from pipetune.general_util.config.environment import has_secrets
    from pipetune.general_util.config.loading import ConfigRequest, config_from

    values = dict(_dotted(resolved))
    if not isinstance(source, str | os.PathLike):
        defaults, is_secret = dict(_dotted(config_from())), has_secrets(values)
        spell = _hydra_override if is_secret else _override
        spelt = [spell(key, value) for key, value in values.items() if value != defaults[key]]
        return Arguments(("-cd", ".") if is_secret else (), tuple(spelt))  # With -cd, Hydra reads the overrides.
    file, given = os.fspath(source), {name.partition(".")[0] for name in settings}
    spell = _hydra_override if ConfigRequest(file=file).primary() else _override
    spelt = [spell(key, value) for key, value in values.items() if key.partition(".")[0] in given]
    return Arguments(_option("--config", file), (*settings.get("overrides", ()), *spelt))


def _dotted(section: "Section", prefix: str = "") -> Iterator[tuple[str, Any]]:
    from pipetune.general_util.config.schema import Section

    for key, value in section:
        if isinstance(value, Section):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _option(flag: str, value: str) -> tuple[str, ...]:
    return (f"{flag}={value}",) if value.startswith("-") else (flag, value)


def _override(key: str, value: Any) -> str:
    text = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    )
    return f"{key}={text}"


def _hydra_override(key: str, value: Any) -> str:
    """The override in Hydra's grammar, which reads those of a composed config. A secret stays an interpolation."""
    from hydra.core.override_parser.types import Quote, QuotedString

    from pipetune.general_util.config.environment import with_interpolations

    def spell(item: Any) -> str:
        if isinstance(item, list):
            return f"[{','.join(map(spell, item))}]"
        if isinstance(item, dict):
            return "{" + ",".join(f"{name}:{spell(each)}" for name, each in item.items()) + "}"
        return QuotedString(item, Quote.double).with_quotes() if isinstance(item, str) else json.dumps(item)

    return f"{key}={spell(with_interpolations(value, key))}"
