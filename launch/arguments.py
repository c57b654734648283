"""Command-line parsing that `pipetune` and trainer_pipe.py share."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

from pipetune.general_util.errors import UserError

if TYPE_CHECKING:
    from pipetune.general_util.config.loading import ConfigRequest
    from pipetune.general_util.config.schema import Config

DEFAULT_MASTER_PORT = 29500
DEFAULT_RESTART_WAIT_SECONDS = 600
_HIGHEST_PORT = 65535


@dataclass(frozen=True)
class LaunchOptions:
    """Where to start ranks. The fields are `pipetune train`'s options."""

    nproc: int | None = None
    hostfile: str | None = None
    master_addr: str | None = None
    master_port: int = DEFAULT_MASTER_PORT
    env: Sequence[str] = ()
    max_restarts: int = 0
    restart_wait: float = DEFAULT_RESTART_WAIT_SECONDS

    def check(self) -> None:
        """Refuses what the command line's parser would have, for callers from Python."""
        if self.nproc is not None and self.hostfile is not None:
            raise UserError("Give nproc or hostfile, not both.")
        for name, least in (("nproc", 1), ("master_port", 1), ("max_restarts", 0)):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < least):
                raise UserError(f"{name} needs a whole number of at least {least}, not {value!r}.")
        if isinstance(self.env, str):
            raise UserError(f"env is a list of names: write [{self.env.partition('=')[0]!r}].")

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self:
        """The options in parsed arguments. Those that the command lacks keep their defaults."""
        return cls(**{field.name: getattr(arguments, field.name) for field in fields(cls) if field.name in arguments})


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are UserErrors."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # A new option would break abbreviations in use.

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse_settings(self, argv: Sequence[str]) -> argparse.Namespace:
        """Like `parse_args`, but key=value may come before, between and after the options."""
        arguments, rest = self.parse_known_args(argv)
        if not hasattr(arguments, "settings"):
            if rest:
                self.error(f"unrecognized arguments: {' '.join(rest)}")
            return arguments
        arguments, rest = self.parse_known_args(_joined_with_values(argv, rest))
        words = [*arguments.settings, *rest]
        arguments.settings = [word for word in words if not _is_config_file(word)]
        files = [*([] if arguments.config is None else [arguments.config]), *filter(_is_config_file, words)]
        if len(files) > 1:
            self.error(
                f"there can be one config file, not {' and '.join(files)}. Hydra's defaults list combines several"
            )
        arguments.config = files[0] if files else None
        return arguments


def _joined_with_values(argv: Sequence[str], unknown: Sequence[str]) -> list[str]:
    """Makes one word of `--learning_rate 1e-5`, since argparse would part an unknown option from its value."""
    words: list[str] = []
    for word in argv:
        is_open = words and words[-1] in unknown and re.fullmatch(r"--[\w.-]+", words[-1])
        if is_open and not re.match(r"-[-a-zA-Z]|[+~]*[\w.]+=", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _is_config_file(word: str) -> bool:
    return word.endswith((".yaml", ".yml")) and ("=" not in word or os.path.isfile(word))


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE.yaml", help="settings from a file, or a recipe's name")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="settings, which win over the config")
    hydra = parser.add_argument_group(
        "Hydra", "With any of these, Hydra composes the settings and reads the overrides."
    )
    hydra.add_argument(
        "-cp", "--config-path", type=nonempty, metavar="DIR", help="the configs' folder (conf, or this one)"
    )
    hydra.add_argument("-cn", "--config-name", type=nonempty, metavar="NAME", help="the primary config (config)")
    hydra.add_argument("-cd", "--config-dir", type=nonempty, metavar="DIR", help="another folder to search")
    hydra.add_argument("-m", "--multirun", action="store_true", help="train: a job for each combination in key=a,b")


def config_request(arguments: argparse.Namespace) -> "ConfigRequest":
    """What the arguments of `add_settings` ask for."""
    from pipetune.general_util.config.loading import ConfigRequest  # Not at the top, so that `--help` starts at once.

    flags: dict[str, Any] = {
        name: getattr(arguments, name, None) for name in ("config_path", "config_name", "config_dir")
    }
    return ConfigRequest(arguments.settings, arguments.config, **flags, multirun=getattr(arguments, "multirun", False))


def read_config(arguments: argparse.Namespace, **values: Any) -> "Config":
    """The one Config that the arguments of `add_settings` give, with `values` laid over it. It prints warnings."""
    from pipetune.general_util.config.loading import build_config
    from pipetune.general_util.remote.retry import warn

    request = config_request(arguments)
    if request.multirun:
        raise UserError("-m sweeps over training runs. To compare what they wrote, use `pipetune report` or `eval`.")
    return build_config(replace(request, values=values), warn)


def add_host_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--nproc",
        type=whole_number(1),
        metavar="N",
        help="ranks on this host (the visible GPUs, or num_stages on a CPU)",
    )
    where.add_argument("--hostfile", type=nonempty, metavar="FILE", help="run over ssh on these hosts: `HOST slots=N`")
    parser.add_argument(
        "--master-addr", "--master_addr", metavar="ADDRESS", help="where the others reach the first host"
    )
    parser.add_argument(
        "--master-port",
        "--master_port",
        type=whole_number(1, _HIGHEST_PORT),
        default=DEFAULT_MASTER_PORT,
        metavar="PORT",
        help=f"and its port ({DEFAULT_MASTER_PORT})",
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME", help="pass this variable on to the hosts too"
    )


def host_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """What `add_host_options` has parsed, as keyword arguments."""
    return {name: getattr(arguments, name) for name in ("nproc", "hostfile", "master_addr", "master_port", "env")}


def nonempty(text: str) -> str:
    if not text:  # An unset shell variable gives this.
        raise argparse.ArgumentTypeError("cannot be empty")
    return text


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    """An argparse type for an integer from `least` to `most`."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least or (most and int(text) > most):
            limits = f"from {least} to {most}" if most else f"of at least {least}"
            raise argparse.ArgumentTypeError(f"needs a whole number {limits}, not {text!r}")
        return int(text)

    return parse
