"""The folders of a run on S3, where there is no rename.

A folder is complete once it has a manifest. While it is being uploaded or removed it has a marker instead, which
lists its files: that tells our own remains, which may be deleted, from anybody else's files, which never are.
"""

import itertools
import tempfile
from contextlib import suppress
from pathlib import Path

from pipetune.checkpoint.format import file_names, run_layout
from pipetune.checkpoint.format.lineage import History
from pipetune.checkpoint.format.manifest import MANIFEST, Manifest
from pipetune.general_util.console import Console
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.remote.retry import with_retries
from pipetune.general_util.remote.s3 import S3Folder
from pipetune.general_util.remote.s3_probe import probe_file

MARKER = ".unfinished"
WRITER = ".writer"


class S3Mirror:
    def __init__(self, root: S3Folder, token: str, console: Console) -> None:
        self.root, self._token, self._console = root, token, console

    def try_access(self, rank: int) -> None:
        """Tries all that a run will do: write, read back, upload with the program that moves files, list and delete."""
        name = f".probe-{self._token}-{rank}"

        def attempt() -> str | None:
            with tempfile.TemporaryDirectory() as folder, probe_file(self.root / name, name) as warning:
                Path(folder, name).write_bytes(b"uploaded")
                (self.root / name).upload([name], Path(folder))
            return warning

        if (warning := with_retries(attempt, self._console.alert)) and rank == 0:
            self._console.alert(warning)

    def claim(self) -> None:
        """Names this job as the prefix's writer.

        S3 has no lock that ends with its holder, so the job that started last writes, and the other fails
        `check_claim`.
        """
        self.root.write(WRITER, self._token.encode())

    def check_claim(self) -> None:
        if self.root.read(WRITER) not in (None, self._token.encode()):
            raise UserError(f"Another job now writes to {self.root}. Give each run its own aws_output_bucket.")

    def open(self, name: str, manifest: Manifest) -> set[str]:
        """Makes room for an upload. Returns the files that an earlier attempt at it got through."""
        self.check_claim()
        folder = self.root / name
        present = folder.list()
        complete = self._manifest(folder, MANIFEST) if MANIFEST in present else None
        if complete and complete.id == manifest.id:
            return set()  # This is a repair or a retry, which writes the same bytes again.
        arrived: set[str] = set()
        if complete and replaces(manifest.history, complete):
            self.remove(name, complete)
        elif MANIFEST not in present and MARKER in present:
            if (unfinished := self._manifest(folder, MARKER)) and unfinished.id == manifest.id:
                arrived = {file for file, entry in manifest.files.items() if present.get(file) == entry.size}
            self.clear_remains(name, keep=manifest)
        elif present:
            self._set_aside(name, list(present))
        folder.write(MARKER, manifest.to_bytes())
        return arrived

    def close(self, name: str, manifest: Manifest) -> None:
        """Writes the manifest, once S3 lists every host's files."""
        self.check_claim()
        folder = self.root / name
        sizes = folder.list()
        for file, entry in manifest.files.items():
            if sizes.get(file) != entry.size:
                raise PipetuneError(f"{folder}/{file} did not arrive whole.")
        folder.write(MANIFEST, manifest.to_bytes())
        folder.delete([MARKER])

    def remove(self, name: str, manifest: Manifest) -> None:
        """Deletes a save, manifest first, so that it is never listed as complete with files missing."""
        folder = self.root / name
        present = self._manifest(folder, MANIFEST)
        if present and present.id == manifest.id:
            folder.write(MARKER, manifest.to_bytes())
            folder.delete([MANIFEST])
            folder.delete(manifest.files)
            folder.delete([MARKER])
        else:
            self.clear_remains(name)

    def clear_remains(self, name: str, keep: Manifest | None = None) -> None:
        """Deletes what an interrupted upload or removal left. A complete folder stays."""
        folder = self.root / name
        unfinished = self._manifest(folder, MARKER)
        if unfinished is None or folder.read(MANIFEST) is not None:
            return
        with suppress(UserError):  # The policy may not allow it, and a lifecycle rule does the same.
            folder.abort_uploads(unfinished.files)
        if keep is None or keep.id != unfinished.id:
            folder.delete(unfinished.files)
            folder.delete([MARKER])

    def free_name(self, name: str) -> S3Folder:
        """The first superseded/K that holds nothing of this name."""
        places = (self.root / f"{file_names.SUPERSEDED}/{number}" for number in itertools.count(1))
        return next(place for place in places if not any(key.split("/")[0] == name for key in place.list()))

    def _set_aside(self, name: str, files: list[str]) -> None:
        folder, aside = self.root / name, self.free_name(name) / name
        last = [MANIFEST] if MANIFEST in files else []
        rest = [file for file in files if file != MANIFEST]
        folder.copy(rest, aside)
        folder.copy(last, aside)
        folder.delete(last)
        folder.delete(rest)
        self._console.alert(f"What was at {folder} is now at {aside}.")

    def _manifest(self, folder: S3Folder, name: str) -> Manifest | None:
        return run_layout.intact_manifest(folder.read(name), str(folder))


def replaces(history: History, present: Manifest) -> bool:
    """Whether a new save may delete the folder that has its name: only the run's own earlier final model."""
    return present.kind == "model" and history.includes(present.history, present.step or 0)
