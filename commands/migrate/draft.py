"""A config in the middle of its translation: their keys, ours so far, and the notes for the user."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipetune.general_util.config.other_tools import FOREIGN_KEYS
from pipetune.general_util.config.overrides import is_setting, is_text, scalar, type_of


@dataclass
class Notes:
    changed: list[str] = field(default_factory=list)
    """What has changed meaning."""
    needless: dict[str, list[str]] = field(default_factory=dict)
    """The keys without an effect, by the reason."""
    missing: list[str] = field(default_factory=list)
    """What pipetune cannot do."""


class Draft:
    def __init__(self, theirs: dict[str, Any]) -> None:
        self.theirs = {name: _as_number(name, value) for name, value in theirs.items()}
        self.ours: dict[str, Any] = {}
        """By dotted key."""
        self.renamed: dict[str, str] = {}
        """Their keys whose values stand unchanged under one of ours, so that interpolations can follow them."""
        self.decided: set[str] = set()
        """Our keys that `ds_cfg` decides."""
        self.notes = Notes()
        self.left = {name: None for name, value in theirs.items() if value is not None and value != ""}
        """The keys that no rule has taken yet, in the file's order."""

    def has(self, *names: str) -> bool:
        return any(self.theirs.get(name) is not None for name in names)

    def value(self, name: str) -> Any:
        """Their value, resolved, for a rule that has to look at it. One that cannot be resolved here stays text."""
        value = self.theirs.get(name)
        if "${" not in str(value):
            return value
        try:
            resolved = OmegaConf.create(self.theirs)[name]
            return OmegaConf.to_container(resolved, resolve=True) if OmegaConf.is_config(resolved) else resolved
        except OmegaConfBaseException:
            return value

    def take(self, *names: str) -> Any:
        """Marks these keys as dealt with, and returns the value of the first that is set."""
        values = [self.value(name) for name in names if name in self.left]
        for name in names:
            self.left.pop(name, None)
        return values[0] if values else None

    def carry(self, name: str, key: str) -> None:
        """Their value becomes ours as it is written."""
        if name not in self.left:
            return
        del self.left[name]
        if self.ours.setdefault(key, self.theirs[name]) == self.theirs[name]:
            self.renamed[name] = key
        else:
            self.notes.changed.append(f"{name} is left out, since another key has set {key}.")

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            self.ours[key] = value

    def skip(self, reason: str, *names: str) -> None:
        for name in names:
            if name in self.left:
                del self.left[name]
                self.notes.needless.setdefault(reason, []).append(name)

    def cannot(self, name: str, reason: str) -> None:
        self.left.pop(name, None)
        self.notes.missing.append(f"{name}: {reason}.")


def as_list(value: Any) -> list[Any]:
    """A list, or the items of a text with commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def _as_number(name: str, value: Any) -> Any:
    """Those tools read "2e-4" as a number where they expect one."""
    key = (FOREIGN_KEYS[name].ours or name if name in FOREIGN_KEYS else name).split(".")
    return scalar(value) if isinstance(value, str) and is_setting(key) and not is_text(type_of(key)) else value
