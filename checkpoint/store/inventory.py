"""What a run has stored: on each host's disk and on S3."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pipetune.checkpoint.format import file_names, run_layout
from pipetune.checkpoint.format.file_names import CHOICE
from pipetune.checkpoint.format.lineage import History, newest
from pipetune.checkpoint.format.manifest import MANIFEST, Damaged, Manifest, is_ours
from pipetune.general_util.remote.s3 import FILES_AT_ONCE, S3Folder


@dataclass(frozen=True)
class Choice:
    """A start with resume=null or a named checkpoint. It has a file of its own, as the job may die before it saves."""

    history: History
    origin: str | None  # the checkpoint, if it is another run's

    def to_bytes(self) -> bytes:
        return json.dumps({"history": self.history.to_json(), "origin": self.origin}, indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        try:
            fields = json.loads(data)
            return cls(History.from_json(fields["history"]), fields["origin"] and str(fields["origin"]))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return None


@dataclass
class FolderCopy:
    """One folder, as one disk or S3 has it."""

    name: str
    where: str
    owner: int | None  # None on S3
    manifest: Manifest | None = None
    present: frozenset[str] = frozenset()  # the files that have the right size
    fault: str | None = None  # a sentence on why there is no manifest
    damaged: bool = False  # pipetune wrote it, but it is unusable


@dataclass
class SavedCheckpoint:
    """One save, with every place that has some of it."""

    name: str
    where: str
    manifest: Manifest
    on_disks: dict[int, frozenset[str]] = field(default_factory=dict)  # the files there, by disk owner
    on_s3: frozenset[str] = frozenset()

    @property
    def step(self) -> int:
        return self.manifest.step or 0

    @property
    def whole_on_disks(self) -> bool:
        return bool(self.on_disks) and self.manifest.files.keys() <= set().union(*self.on_disks.values())

    @property
    def whole_on_s3(self) -> bool:
        return bool(self.on_s3) and self.manifest.files.keys() <= self.on_s3

    @property
    def partly_on_s3(self) -> bool:
        return bool(self.on_s3)


Report = tuple[list[FolderCopy], Choice | None]


class Inventory:
    """All of a run's saves, newest first, merged from the scans of its disks and of S3."""

    def __init__(self, reports: Iterable[Report]) -> None:
        self.unusable: list[FolderCopy] = []
        choices = []
        saves: dict[tuple[str, str | None], SavedCheckpoint] = {}
        for copies, choice in reports:
            choices += [choice] if choice else []
            for copy in copies:
                if copy.manifest is None:
                    self.unusable.append(copy)
                    continue
                stored = saves.setdefault(
                    (copy.name, copy.manifest.id), SavedCheckpoint(copy.name, copy.where, copy.manifest)
                )
                if copy.owner is None:
                    stored.on_s3 = copy.present
                else:
                    stored.on_disks[copy.owner] = copy.present
        self._arrange(saves.values(), choices)

    def _arrange(self, saves: Iterable[SavedCheckpoint], choices: list[Choice]) -> None:
        ordered = sorted(saves, key=lambda one: (one.step, one.manifest.history.started), reverse=True)
        self.checkpoints = [one for one in ordered if one.name != file_names.FINAL]
        self.finals = [one for one in ordered if one.name == file_names.FINAL]
        self.choice = max(choices, key=lambda choice: choice.history.started, default=None)
        self.history = newest([one.manifest.history for one in ordered] + [choice.history for choice in choices])

    def detailed(self, save: SavedCheckpoint) -> SavedCheckpoint:
        """The save with its file lists, which a subclass may leave out until they are asked for."""
        return save

    def best_known_manifest(self, save: SavedCheckpoint) -> Manifest:
        """The save's manifest, with its file list if this rank has one. Not collective."""
        return save.manifest

    def leading_to(self, history: History) -> list[SavedCheckpoint]:
        """The checkpoints that this history passes through, newest first."""
        return [one for one in self.checkpoints if history.includes(one.manifest.history, one.step)]

    def final_in(self, history: History) -> SavedCheckpoint | None:
        """The final model that this history passes through, or None."""
        return next((one for one in self.finals if history.includes(one.manifest.history, one.step)), None)


def scan_disk(parent: Path, owner: int) -> Report:
    paths = [path for path in sorted(parent.iterdir()) if file_names.is_run_folder(path.name)]
    choice = Choice.parse((parent / CHOICE).read_bytes()) if (parent / CHOICE).is_file() else None
    return [_check_name(scan_folder(path, owner)) for path in paths], choice


def scan_s3(root: S3Folder) -> Report:
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        scanned = pool.map(lambda name: scan_s3_folder(root / name), filter(file_names.is_run_folder, root.folders()))
        copies = [_check_name(one) for one in scanned]
    choice = root.read(CHOICE)
    return copies, Choice.parse(choice) if choice else None


def scan_folder(folder: Path, owner: int) -> FolderCopy:
    """A folder's manifest, and its files that have the right size. No checksum is computed."""

    def size(name: str) -> int | None:
        try:
            return (folder / name).stat().st_size
        except OSError:  # The fault is reported when the files are verified.
            return None

    copy = _examine(FolderCopy(folder.name, str(folder), owner), run_layout.read_manifest(folder), size)
    # On a disk a folder gets its name after its manifest, so one of ours that has none has lost it.
    copy.damaged |= copy.manifest is None and any(folder.glob(f"{file_names.RANDOM_FILE_PREFIX}*.safetensors"))
    return copy


def scan_s3_folder(folder: S3Folder) -> FolderCopy:
    data = folder.read(MANIFEST)
    sizes = folder.list() if data else {}
    return _examine(FolderCopy(folder.address.rpartition("/")[2], folder.address, None), data, sizes.get)


def _examine(copy: FolderCopy, data: bytes | None, size: Callable[[str], int | None]) -> FolderCopy:
    if data is None:
        copy.fault = f"{copy.where} is incomplete: it has no {MANIFEST}."
    elif not is_ours(data):
        copy.fault = f"The {MANIFEST} of {copy.where} is damaged, or another program's."
    else:
        try:
            copy.manifest = Manifest.parse(data, copy.where)
            copy.present = frozenset(name for name, entry in copy.manifest.files.items() if size(name) == entry.size)
        except Damaged as error:
            copy.fault, copy.damaged = str(error), True
    return copy


def _check_name(copy: FolderCopy) -> FolderCopy:
    """Marks a folder as unusable if its name is not its manifest's: the user has renamed or copied it."""
    if manifest := copy.manifest:
        name = file_names.FINAL if manifest.kind == "model" else file_names.checkpoint_name(manifest.step or 0)
        if manifest.kind == "shards" or name != copy.name:
            copy.manifest, copy.fault = None, f"{copy.where} was not saved under that name."
    return copy
