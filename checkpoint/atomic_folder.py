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


class Staging:
    """A hidden folder beside the destination. `result` is built in it and then moved; `scratch` is thrown away."""

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.destination = destination
        self.overwrite = overwrite
        self.root = destination.with_name(f".{destination.name[:200]}.partial")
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

    def spare(self, sources: Iterable[Path]) -> None:
        for source in sources:
            if Path(os.path.realpath(source)).is_relative_to(self.destination):
                raise UserError(f"{self.destination} is or holds the source, {source}. Give another folder.")

    def publish(self) -> None:
        self.check_destination()  # again: writing may have taken an hour
        with writing(self.destination):
            for folder, _, _ in os.walk(self.result):
                sync_folder(Path(folder))
            if self.destination.exists():
                self.destination.rename(self._replaced)
            self.result.rename(self.destination)
            sync_folder(self.destination.parent)

    def clear(self) -> None:
        """Also after a process that was killed, perhaps between the two renames."""
        if self._replaced.exists() and self.result.exists() and not self.destination.exists():
            self._replaced.rename(self.destination)
        for folder in (self._replaced, self.result, self.scratch):
            if folder.exists():
                shutil.rmtree(folder)


@contextlib.contextmanager
def staging(destination: str, overwrite: bool) -> Iterator[Staging]:
    if "://" in destination:
        raise UserError(f"The destination must be a local folder, not {destination}. Upload the result afterwards.")
    folder = Path(os.path.realpath(os.path.expanduser(destination)))
    if not folder.name:
        raise UserError(f"{folder} cannot be the destination. Give a new folder.")
    stage = Staging(folder, overwrite)
    try:
        stage.root.mkdir(parents=True, exist_ok=True)
        lock = os.open(stage.root / "lock", os.O_CREAT | os.O_WRONLY, 0o644)
    except OSError as error:
        raise UserError(f"Cannot write in {folder.parent}: {error.strerror}. Give another folder.") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = os.fstat(lock).st_nlink == 0  # its holder finished and removed it just now
        except BlockingIOError:
            taken = True
        if taken:
            raise UserError(f"Another command is writing {folder}. Wait for it, or give another folder.")
        try:
            with writing(folder):
                stage.clear()
                stage.result.mkdir()
            yield stage
        finally:
            with writing(folder):
                stage.clear()
            shutil.rmtree(stage.root, ignore_errors=True)
    finally:
        os.close(lock)
