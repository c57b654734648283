"""What a run has stored: on each host's disk and on S3."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pipetune.checkpoint.format import run_layout as folders
from pipetune.checkpoint.format.lineage import History, newest
from pipetune.checkpoint.format.manifest import MANIFEST, Damaged, Manifest, is_ours
from pipetune.general_util.distributed import Channel
from pipetune.general_util.remote.retry import with_retries
from pipetune.general_util.remote.s3 import FILES_AT_ONCE, S3Folder

from .disks import Disks, run_and_agree

CHOICE = ".history.json"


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
    keeper: int | None  # None on S3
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
    on_disks: dict[int, frozenset[str]] = field(default_factory=dict)  # by keeper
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


class Survey:
    def __init__(self, reports: Iterable[Report]) -> None:
        self.unusable: list[FolderCopy] = []
        choices = []
        saves: dict[tuple[str, str | None], SavedCheckpoint] = {}
        for sightings, choice in reports:
            choices += [choice] if choice else []
            for seen in sightings:
                if seen.manifest is None:
                    self.unusable.append(seen)
                    continue
                stored = saves.setdefault(
                    (seen.name, seen.manifest.id), SavedCheckpoint(seen.name, seen.where, seen.manifest)
                )
                if seen.keeper is None:
                    stored.on_s3 = seen.present
                else:
                    stored.on_disks[seen.keeper] = seen.present
        self._arrange(saves.values(), choices)

    def _arrange(self, saves: Iterable[SavedCheckpoint], choices: list[Choice]) -> None:
        ordered = sorted(saves, key=lambda one: (one.step, one.manifest.history.started), reverse=True)
        self.checkpoints = [one for one in ordered if one.name != folders.FINAL]
        self.finals = [one for one in ordered if one.name == folders.FINAL]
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


def take_stock(disks: Disks, s3: S3Folder | None, channel: Channel) -> Survey:
    """Collective, and under the lock: it first clears up after a job that was killed."""
    from .inventory_summary import Stock  # which builds on this module

    def look(s3: S3Folder | None) -> Survey:
        reports: list[Report] = []
        run_and_agree(channel, lambda: reports.append(look_at_disk(disks.folder, disks.rank)), disks.is_keeper)
        if s3:
            run_and_agree(channel, lambda: reports.append(with_retries(lambda: look_at_s3(s3))), disks.rank == 0)
        return Stock(reports, channel)

    placed = {one.manifest.id for one in look(None).checkpoints}
    run_and_agree(channel, lambda: folders.tidy(disks.folder, placed), disks.is_keeper)
    return look(s3)


def look_at_disk(parent: Path, keeper: int) -> Report:
    paths = [path for path in sorted(parent.iterdir()) if folders.is_run_folder(path.name)]
    choice = Choice.parse((parent / CHOICE).read_bytes()) if (parent / CHOICE).is_file() else None
    return [_as_named(look_at_folder(path, keeper)) for path in paths], choice


def look_at_s3(root: S3Folder) -> Report:
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        seen = pool.map(lambda name: look_at_s3_folder(root / name), filter(folders.is_run_folder, root.folders()))
        sightings = [_as_named(one) for one in seen]
    choice = root.read(CHOICE)
    return sightings, Choice.parse(choice) if choice else None


def look_at_folder(folder: Path, keeper: int) -> FolderCopy:
    def size(name: str) -> int | None:
        try:
            return (folder / name).stat().st_size
        except OSError:  # named when the files are checked
            return None

    seen = _examine(FolderCopy(folder.name, str(folder), keeper), folders.read_manifest(folder), size)
    # On a disk a folder gets its name after its manifest, so one of ours that has none has lost it.
    seen.damaged |= seen.manifest is None and any(folder.glob("random/rank-*.safetensors"))
    return seen


def look_at_s3_folder(folder: S3Folder) -> FolderCopy:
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
        name = folders.FINAL if manifest.kind == "model" else folders.checkpoint_name(manifest.step or 0)
        if manifest.kind == "shards" or name != seen.name:
            seen.manifest, seen.fault = None, f"{seen.where} was not saved under that name."
    return seen
