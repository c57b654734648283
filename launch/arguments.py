"""Command-line parsing that `pipetune` and trainer_pipe.py share."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NoReturn, Self

from pipetune.general_util.errors import UserError

if TYPE_CHECKING:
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
        if hasattr(arguments, "settings"):
            arguments.settings = [*arguments.settings, *rest]
        elif rest:
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return arguments


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE.yaml", help="settings from a file, or a recipe's name")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="settings, which win over --config")


def read_config(arguments: argparse.Namespace) -> "Config":
    """The settings that the arguments of `add_settings` give."""
    from pipetune.general_util.config.loading import load_config  # Not at the top, so that `--help` starts at once.

    return load_config(arguments.settings, arguments.config)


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
