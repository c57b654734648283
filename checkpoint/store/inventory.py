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
    """A start with resume=null or a named checkpoint. Kept on its own, since the job may die before its first save."""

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
    damaged: bool = False  # ours beyond doubt, but unusable


@dataclass
class SavedCheckpoint:
    """One save, with every place that has some of it."""

    name: str
    where: str
    manifest: Manifest
    on_disks: dict[int, frozenset[str]] = field(default_factory=dict)  # by owner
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
    def __init__(self, reports: Iterable[Report]) -> None:
        self.unusable: list[FolderCopy] = []
        choices = []
        saves: dict[tuple[str, str | None], SavedCheckpoint] = {}
        for copies, choice in reports:
            choices += [choice] if choice else []
            for seen in copies:
                if seen.manifest is None:
                    self.unusable.append(seen)
                    continue
                stored = saves.setdefault(
                    (seen.name, seen.manifest.id), SavedCheckpoint(seen.name, seen.where, seen.manifest)
                )
                if seen.owner is None:
                    stored.on_s3 = seen.present
                else:
                    stored.on_disks[seen.owner] = seen.present
        self._arrange(saves.values(), choices)

    def _arrange(self, saves: Iterable[SavedCheckpoint], choices: list[Choice]) -> None:
        ordered = sorted(saves, key=lambda one: (one.step, one.manifest.history.started), reverse=True)
        self.checkpoints = [one for one in ordered if one.name != file_names.FINAL]
        self.finals = [one for one in ordered if one.name == file_names.FINAL]
        self.choice = max(choices, key=lambda choice: choice.history.started, default=None)
        self.history = newest([one.manifest.history for one in ordered] + [choice.history for choice in choices])

    def detailed(self, save: SavedCheckpoint) -> SavedCheckpoint:
        """The save with its files. Here each has them already."""
        return save

    def best_known_manifest(self, save: SavedCheckpoint) -> Manifest:
        return save.manifest

    def leading_to(self, history: History) -> list[SavedCheckpoint]:
        """The checkpoints that this history passes through, newest first."""
        return [one for one in self.checkpoints if history.includes(one.manifest.history, one.step)]

    def final_in(self, history: History) -> SavedCheckpoint | None:
        return next((one for one in self.finals if history.includes(one.manifest.history, one.step)), None)


def scan_disk(parent: Path, owner: int) -> Report:
    paths = [path for path in sorted(parent.iterdir()) if file_names.is_run_folder(path.name)]
    choice = Choice.parse((parent / CHOICE).read_bytes()) if (parent / CHOICE).is_file() else None
    return [_as_named(scan_folder(path, owner)) for path in paths], choice


def scan_s3(root: S3Folder) -> Report:
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        seen = pool.map(lambda name: scan_s3_folder(root / name), filter(file_names.is_run_folder, root.folders()))
        copies = [_as_named(one) for one in seen]
    choice = root.read(CHOICE)
    return copies, Choice.parse(choice) if choice else None


def scan_folder(folder: Path, owner: int) -> FolderCopy:
    def size(name: str) -> int | None:
        try:
            return (folder / name).stat().st_size
        except OSError:  # named when the files are checked
            return None

    seen = _examine(FolderCopy(folder.name, str(folder), owner), run_layout.read_manifest(folder), size)
    # On a disk a folder gets its name after its manifest, so one of ours that has none has lost it.
    seen.damaged |= seen.manifest is None and any(folder.glob(f"{file_names.RANDOM_FILE_PREFIX}*.safetensors"))
    return seen


def scan_s3_folder(folder: S3Folder) -> FolderCopy:
    data = folder.read(MANIFEST)
    sizes = folder.list() if data else {}
    return _examine(FolderCopy(folder.address.rpartition("/")[2], folder.address, None), data, sizes.get)


def _examine(seen: FolderCopy, data: bytes | None, size: Callable[[str], int | None]) -> FolderCopy:
    if data is None:
        seen.fault = f"{seen.where} is incomplete: it has no {MANIFEST}."
    elif not is_ours(data):
        seen.fault = f"The {MANIFEST} of {seen.where} is damaged, or another program's."
    else:
        try:
            seen.manifest = Manifest.parse(data, seen.where)
            seen.present = frozenset(name for name, entry in seen.manifest.files.items() if size(name) == entry.size)
        except Damaged as error:
            seen.fault, seen.damaged = str(error), True
    return seen


def _as_named(seen: FolderCopy) -> FolderCopy:
    """A folder that somebody renamed or copied is theirs."""
    if manifest := seen.manifest:
        name = file_names.FINAL if manifest.kind == "model" else file_names.checkpoint_name(manifest.step or 0)
        if manifest.kind == "shards" or name != seen.name:
            seen.manifest, seen.fault = None, f"{seen.where} was not saved under that name."
    return seen
