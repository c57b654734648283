"""Making a folder appear whole or not at all, without destroying what the user did not ask to lose."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipetune.checkpoint.format.file_names import OPTIMIZER_FOLDER
from pipetune.checkpoint.format.safetensors_writer import writing
from pipetune.general_util.errors import UserError
from pipetune.general_util.files import sync_folder
from pipetune.models.arch.param_names import CONFIG
from pipetune.models.lora.peft_format import ADAPTER_WEIGHTS

_LONGEST_NAME = 200  # characters, which leaves room for a suffix within a file name's limit


class AtomicFolder:
    """A hidden folder beside the destination. `result` is built in it and then moved; `scratch` is thrown away."""

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.destination = destination
        self.overwrite = overwrite
        self.root = destination.with_name(f".{destination.name[:_LONGEST_NAME]}.partial")
        self.result, self.scratch, self._replaced = self.root / "result", self.root / "scratch", self.root / "replaced"

    def check_destination(self) -> None:
        folder = self.destination
        if not folder.exists():
            return
        if not folder.is_dir():
            raise UserError(f"{folder} is a file. Give a new folder.")
        if folder.is_mount() or Path.cwd().is_relative_to(folder):
            raise UserError(f"{folder} is a mount point or holds the current folder. Give a new folder inside it.")
        if not any(folder.iterdir()):
            return
        if not self.overwrite:
            raise UserError(f"{folder} is not empty. Give a new folder, or add --overwrite to replace it.")
        is_model = (folder / CONFIG).is_file() or (folder / ADAPTER_WEIGHTS).is_file()
        if not is_model or (folder / OPTIMIZER_FOLDER).is_dir():
            raise UserError(
                f"--overwrite replaces only a model's folder, and {folder} is a checkpoint or has no {CONFIG}. "
                "Give a new folder, or delete this one yourself."
            )

    def protect(self, sources: Iterable[Path]) -> None:
        """Refuses a destination that is or holds one of the sources, which publishing would delete."""
        for source in sources:
            if Path(os.path.realpath(source)).is_relative_to(self.destination):
                raise UserError(f"{self.destination} is or holds the source, {source}. Give another folder.")

    def publish(self) -> None:
        """Syncs `result`, and renames it to the destination."""
        self.check_destination()  # It is checked again, since writing may have taken an hour.
        with writing(self.destination):
            for folder, _, _ in os.walk(self.result):
                sync_folder(Path(folder))
            if self.destination.exists():
                self.destination.rename(self._replaced)
            self.result.rename(self.destination)
            sync_folder(self.destination.parent)

    def clear(self) -> None:
        """Deletes the hidden folders. If a process was killed between the two renames, it restores the old one."""
        if self._replaced.exists() and self.result.exists() and not self.destination.exists():
            self._replaced.rename(self.destination)
        for folder in (self._replaced, self.result, self.scratch):
            if folder.exists():
                shutil.rmtree(folder)


@contextlib.contextmanager
def atomic_folder(destination: str, overwrite: bool) -> Iterator[AtomicFolder]:
    """An AtomicFolder for `destination`, locked against other commands, and cleared away on exit."""
    if "://" in destination:
        raise UserError(f"The destination must be a local folder, not {destination}. Upload the result afterwards.")
    folder = Path(os.path.realpath(os.path.expanduser(destination)))
    if not folder.name:
        raise UserError(f"{folder} cannot be the destination. Give a new folder.")
    output = AtomicFolder(folder, overwrite)
    try:
        output.root.mkdir(parents=True, exist_ok=True)
        lock = os.open(output.root / "lock", os.O_CREAT | os.O_WRONLY, 0o644)
    except OSError as error:
        raise UserError(f"Cannot write in {folder.parent}: {error.strerror}. Give another folder.") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = os.fstat(lock).st_nlink == 0  # Its holder has just finished and removed it.
        except BlockingIOError:
            taken = True
        if taken:
            raise UserError(f"Another command is writing {folder}. Wait for it, or give another folder.")
        try:
            with writing(folder):
                output.clear()
                output.result.mkdir()
            yield output
        finally:
            with writing(folder):
                output.clear()
            shutil.rmtree(output.root, ignore_errors=True)
    finally:
        os.close(lock)
