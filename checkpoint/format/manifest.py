"""manifest.json: the files of a folder with their sizes and checksums. A folder is complete once it has one."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.remote.s3 import stays_inside

from .file_names import MANIFEST
from .lineage import History

FORMAT = "pipetune"
FORMAT_VERSION = 1

Kind = Literal["checkpoint", "shards", "model"]


class Damaged(PipetuneError):
    """Stored files are not what was written."""


@dataclass(frozen=True)
class FileEntry:
    size: int
    sha256: str

    def matches(self, data: bytes) -> bool:
        return hashlib.sha256(data).hexdigest() == self.sha256

    def fault(self, path: Path) -> str | None:
        """How the file differs from this entry, as the end of a sentence, or None."""
        try:
            size = path.stat().st_size
            if size != self.size:
                return f"has {size} bytes instead of {self.size}"
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except (FileNotFoundError, NotADirectoryError):
            return "is missing"
        except PermissionError as error:  # The file may be intact, so its checkpoint must not be skipped.
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its owner and permissions.") from error
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        return None if digest == self.sha256 else "does not match its checksum"


@dataclass
class Manifest:
    kind: Kind
    files: dict[str, FileEntry]
    step: int | None = None
    id: str | None = None  # tells two saves of one step apart
    best_step: int | None = None
    history: History = field(default_factory=History)

    def to_bytes(self) -> bytes:
        fields = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "kind": self.kind,
            "step": self.step,
            "id": self.id,
            "best_step": self.best_step,
            "history": self.history.to_json(),
            "files": {name: asdict(entry) for name, entry in sorted(self.files.items())},
        }
        return json.dumps(fields | {"sha256": _checksum(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, where: str) -> Self:
        """Reads and validates a manifest, or raises Damaged. `where` names its folder in messages."""
        try:
            fields = json.loads(data)
            if fields["format"] != FORMAT or type(fields["version"]) is not int or fields["version"] < 1:
                raise ValueError("unknown format")
            if fields.pop("sha256") != _checksum(fields):  # First, or a flipped bit could look like a later version.
                raise ValueError("it does not match its checksum")
            if fields["version"] > FORMAT_VERSION:
                raise UserError(
                    f"{where} has format version {fields['version']}, and this pipetune reads up to version "
                    f"{FORMAT_VERSION}. Upgrade pipetune."
                )
            manifest = cls(
                kind=fields["kind"],
                files={name: FileEntry(entry["size"], entry["sha256"]) for name, entry in fields["files"].items()},
                step=fields["step"],
                id=fields["id"],
                best_step=fields["best_step"],
                history=History.from_json(fields["history"]),
            )
            manifest._check()
        except KeyError as error:
            raise Damaged(f"The {MANIFEST} of {where} is damaged: it has no field {error}.") from error
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise Damaged(f"The {MANIFEST} of {where} is damaged: {error}.") from error
        return manifest

    def _check(self) -> None:
        if self.kind not in get_args(Kind):
            raise ValueError(f"unknown kind {self.kind!r}")
        if any(step is not None and (type(step) is not int or step < 0) for step in (self.step, self.best_step)):
            raise ValueError("a step is not a whole number")
        if self.id is not None and not re.fullmatch("[0-9a-f]{32}", self.id):  # It becomes part of folder names.
            raise ValueError("its id is not 32 hexadecimal digits")
        for name, entry in self.files.items():
            if not stays_inside(name):
                raise ValueError(f"the name {name!r} points outside the folder")
            if type(entry.size) is not int or not isinstance(entry.sha256, str):
                raise ValueError(f"{name} has no valid size and checksum")

    def verify(self, folder: Path, names: Iterable[str] | None = None) -> None:
        for name in self.files if names is None else names:
            fault = self.files[name].fault(folder / name) if name in self.files else f"is not in the {MANIFEST}"
            if fault:
                raise Damaged(f"{folder / name} {fault}.")


def is_ours(data: bytes) -> bool:
    """Whether this is our manifest, even a damaged one, and not another tool's file of the same name."""
    return re.search(rb'"format"\s*:\s*"%s"' % FORMAT.encode(), data) is not None


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
