"""Writing a folder from all ranks: every rank's files, then the manifest, then the folder's name."""

import os
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pipetune.checkpoint.format import run_layout as folders
from pipetune.checkpoint.format.manifest import MANIFEST, FileEntry, Manifest
from pipetune.checkpoint.format.safetensors_writer import Content, write_file, writing
from pipetune.checkpoint.load.host_copy import Move, transfer
from pipetune.checkpoint.store.disks import Disks, run_and_agree
from pipetune.general_util.distributed import Channel
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.remote.s3 import stays_inside

Files = Iterable[tuple[str, Content]]
"""A rank's share of a folder. Iterating may run collectives."""


@dataclass
class Written:
    manifest: Manifest
    holders: dict[str, int]  # for each file, a rank on whose disk it lies
    set_aside: list[Path]


def write_folder(folder: Path, files: Files, channel: Channel, step: int) -> Manifest:
    """Collective and blocking. Replaces an earlier save of that name, and nothing else."""
    folder = Path(os.path.abspath(folder))
    disks = Disks(folder.parent, channel)

    def check() -> None:
        if folder.exists() and not folders.manifest_of(folder) and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not a checkpoint. Move it, or save under another name.")

    run_and_agree(channel, check, disks.is_keeper)
    draft = Manifest("checkpoint", {}, step)
    return write(folder.name, files, draft, disks, channel, replaces=lambda _: True).manifest


def write(
    name: str,
    files: Files,
    draft: Manifest,
    disks: Disks,
    channel: Channel,
    *,
    progress: Callable[[], None] = lambda: None,
    replaces: Callable[[Manifest], bool] = lambda _: False,
    on_first_disk: bool = False,
) -> Written:
    """Collective. `draft` is the manifest without id and files. A folder of that name is kept unless it `replaces`."""
    folder = disks.folder / name
    draft = replace(draft, id=channel.gather(uuid.uuid4().hex)[0])
    staged = folders.staging(folder, draft.id)
    keeps_it = disks.rank == 0 if on_first_disk else disks.is_keeper
    try:
        shares = run_and_agree(channel, lambda: _write_share(staged, files, progress))
        manifest = replace(draft, files={file: entry for share in shares for file, entry in share.items()})
        holders = {file: rank for rank, share in enumerate(shares) for file in share}
        if len(holders) != sum(map(len, shares)):
            raise ValueError(f"two ranks wrote the same file of {folder}")
        if on_first_disk:
            moves = [Move(file, rank, 0) for file, rank in sorted(holders.items()) if disks.keepers[rank] != 0]
            run_and_agree(channel, lambda: transfer(moves, manifest, staged, staged, channel, progress))
            holders = dict.fromkeys(holders, 0)
        run_and_agree(channel, lambda: folders.seal(staged, manifest), keeps_it)
    except PipetuneError:
        if disks.is_keeper:
            folders.discard(staged)  # the disk may be full
        raise

    def place() -> Path | None:
        present = folders.manifest_of(folder)
        spent = present is not None and replaces(present) and not folders.has_additions(folder, present)
        if keeps_it:
            return folders.place(staged, folder, replace=spent)
        folders.discard(staged)
        if spent:  # this host used to be the first, and its folder would pass for the new one
            folders.remove(folder)
        return None

    # Every disk is sealed by now, so a restart can finish the renames if one of them happened.
    set_aside = run_and_agree(channel, place, disks.is_keeper)
    return Written(manifest, holders, sorted({path for path in set_aside if path}))


def _write_share(staged: Path, files: Files, progress: Callable[[], None]) -> dict[str, FileEntry]:
    entries: dict[str, FileEntry] = {}
    failure: PipetuneError | None = None
    for name, content in files:
        if not stays_inside(name) or name == MANIFEST or name in entries:
            raise ValueError(f"{name!r} cannot be a file of a checkpoint")
        if failure is None:  # else go on all the same: other ranks wait in the generator's collectives
            try:
                entries[name] = write_file(staged / name, content)
            except PipetuneError as error:
                failure = error
        progress()
    if failure:
        raise failure
    with writing(staged):
        folders.sync_entries(staged, entries)
    return entries
