"""Taking secrets out of a config before anything reads it, so that neither the output nor a message can hold one.

A reference to an environment variable takes the place of each.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from pipetune.general_util.config.interpolation import leaves

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|password|passwd|passphrase|credentials?|auth|authorization|cookie|webhook(_url)?|"
    r"(api|access|secret|private|account|wandb)_?key(_id)?)$"
)
_TOKEN_NAME = re.compile(r"(^|_)token$")
_VOCABULARY_NAME = re.compile(r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|image|video|audio|start|end|stop)_token$")
_RANDOM = re.compile(r"(?=.*\d)[\w+/=-]{16,}")
_SECRET_TEXT = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|api_org|gh[opsu])_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{32,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?<=://)[^/\s${}]+(?=@)"
)
"""Tokens that are known by their form, and the user and password in an address."""
_QUERY = re.compile(r"https?://[^\s?]+\?([^\s${}]+)(?!\S)")
_REFERENCE = re.compile(r"(?:Bearer )?\$\{(oc\.env:)?([\w.]+)\}")
_VARIABLE = re.compile(r"\$\{(?:oc\.env:\s*)?(\w+)")
_SHORTEST_SEARCHED = 6  # A shorter secret is hidden under its own key only: elsewhere the text is something else.


class Credentials:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        values = dict(leaves(settings))
        self._paths = {path for path, value in values.items() if _is_secret(path, value)}
        pending = list(self._paths)
        self._given_variables: list[str] = []
        while pending:  # What a secret's key refers to is the secret.
            if reference := _REFERENCE.fullmatch(str(values[path := pending.pop()])):
                self._paths.discard(path)
                if reference[1]:
                    self._given_variables.append(reference[2])
                elif (target := tuple(reference[2].split("."))) in values:
                    values[path] = None
                    self._paths.add(target)
                    pending.append(target)
        self._variables: dict[str, str] = {}
        """By the secret."""
        for path, value in values.items():
            if path in self._paths:
                self._add(str(value), path)
        for path, value in values.items():
            for secret in (*_SECRET_TEXT.findall(str(value)), *_QUERY.findall(str(value))):
                self._add(secret, (*path, "secret"))
        self._from_environment = {
            os.environ[name]: name for name in _VARIABLE.findall(str(settings)) if name in os.environ
        }
        self.settings: dict[str, Any] = _mapped(settings, self._hidden)
        """The config without its secrets."""

    def _add(self, secret: str, path: tuple[str, ...]) -> None:
        self._variables.setdefault(secret, re.sub(r"\W", "_", "_".join(path), flags=re.ASCII).upper())

    def _hidden(self, path: tuple[str, ...], value: Any) -> Any:
        if path in self._paths:
            return _reference(self._variables[str(value)])
        if not isinstance(value, str):
            return value
        # A short user and password is replaced only where it stands in an address.
        text = _SECRET_TEXT.sub(lambda found: _reference(self._variables[found[0]]), value)
        return _replaced(text, self._variables)

    def variables_in(self, text: str) -> list[str]:
        """The variables that stand for secrets in this translation."""
        return [name for name in dict.fromkeys(self._variables.values()) if _reference(name) in text]

    def with_stand_ins(self, text: str) -> str:
        """The translation as it loads before the variables that hold secrets are set."""
        for name in (*self._variables.values(), *self._given_variables):
            text = text.replace(_reference(name), "hidden")
        return text

    def without_environment(self, message: str) -> str:
        """A message on the loaded config, with the names of environment variables in place of their values."""
        return _replaced(message, self._from_environment)


def without_secrets(message: str, source: str) -> str:
    """A message on a file that cannot be parsed, without what looks like a secret in the file's text."""
    for name, value in re.findall(r"""([\w-]+)["']?[ \t]*:[ \t]+["'!*&]*([^\s"',]+)""", source):
        if _is_secret((name,), value):
            message = message.replace(value, "...")
    return _SECRET_TEXT.sub("...", message)


def _is_secret(path: tuple[str, ...], value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        return False
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower() for name in path if not name.isdecimal()]
    if any(map(_SECRET_NAME.search, names)):
        return True
    if not isinstance(value, str) or not names:
        return False
    if _TOKEN_NAME.search(names[-1]):
        return not _VOCABULARY_NAME.search(names[-1]) and not value.startswith(("<", "["))
    return names[-1].rpartition("_")[2] == "key" and bool(_RANDOM.fullmatch(value))


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _replaced(text: str, variables: Mapping[str, str]) -> str:
    secrets = sorted((each for each in variables if len(each) >= _SHORTEST_SEARCHED), key=len, reverse=True)
    if not secrets:
        return text
    return re.sub("|".join(map(re.escape, secrets)), lambda found: _reference(variables[found[0]]), text)


def _mapped(value: Any, change: Callable[[tuple[str, ...], Any], Any], path: tuple[str, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        return {name: _mapped(item, change, (*path, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change, (*path, str(index))) for index, item in enumerate(value)]
    return change(path, value)
