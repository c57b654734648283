"""Which ranks see the same folder, who acts for each disk, and how the ranks agree on an outcome."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pipetune.checkpoint.format.safetensors_writer import writing
from pipetune.general_util.distributed import Channel
from pipetune.general_util.errors import PipetuneError, UserError

T = TypeVar("T")

LOCK = ".lock"
LOCK_SECONDS = 3.0  # how long to wait for the lock, since a killed job takes a moment to die
_POLL_SECONDS = 0.1
_HOLDER_BYTES = 200  # the most that is read of the lock file


def run_and_agree(channel: Channel, action: Callable[[], T], here: bool = True) -> list[T]:
    """Runs `action` where `here` is true. All ranks get those results, in rank order, or all raise the first error."""
    results: list[T] = []
    error: PipetuneError | None = None
    try:
        if here:
            results.append(action())
    except PipetuneError as caught:
        error = caught
    except OSError as caught:
        error = PipetuneError(f"Cannot use {caught.filename or 'the disk'}: {caught.strerror or caught}.")
    outcomes = channel.gather((results, error))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise type(failure)(f"{failure} (rank {rank})" if rank else str(failure))
    return [result for results, _ in outcomes for result in results]


class Disks:
    """Which ranks share the disk that holds a folder.

    Hosts may share the folder or each have their own; the ranks find out by looking for each other's probe files. A
    disk's first rank is its owner, and alone renames and removes folders there. The first rank of each host on a disk
    is a leader, and moves and verifies that host's files. The constructor is collective.
    """

    def __init__(self, folder: Path, channel: Channel, hosts: Sequence[str] | None = None) -> None:
        self.folder = folder
        self.rank = channel.rank
        self.token = channel.gather(uuid.uuid4().hex)[0]
        probes = [folder / f".probe-{self.token}-{rank}" for rank in range(self.rank + 1)]

        def leave_probe() -> None:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                probes[-1].touch()

        try:
            run_and_agree(channel, leave_probe)
            seen = (rank for rank, path in enumerate(probes) if rank == self.rank or path.exists())
            self.owners = run_and_agree(channel, lambda: next(seen))
        finally:
            with suppress(OSError):
                probes[-1].unlink()
        places = list(zip(self.owners, hosts or [""] * channel.size, strict=True))
        self.leaders = [places.index(place) for place in places]
        self.owner, self.leader = self.owners[self.rank], self.leaders[self.rank]
        self.is_owner, self.is_leader = self.owner == self.rank, self.leader == self.rank

    def divide(self, names: Iterable[str], owner: int) -> dict[str, int]:
        """Assigns each file on the disk of `owner` to one of that disk's leaders, in turn."""
        leaders = sorted({leader for leader in self.leaders if self.owners[leader] == owner})
        return {name: leaders[number % len(leaders)] for number, name in enumerate(sorted(names))}


class Lock:
    """Keeps a second job out of a folder. A POSIX lock ends with its process, and no forked child inherits it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOCK
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Takes the lock, or refuses the job. Returns False if the file system has no locks."""
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    return False
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
            if time.monotonic() > deadline:
                holder = (
                    os.pread(self._descriptor, _HOLDER_BYTES, 0).decode(errors="replace").strip() or "unknown process"
                )
                raise UserError(
                    f"output_dir {self._path.parent} is in use by another job ({holder}). "
                    "Wait for it, stop it, or choose another output_dir."
                )
            time.sleep(_POLL_SECONDS)
        with suppress(OSError):  # This only serves the message above, and the disk may be full.
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, f"process {os.getpid()} on {os.uname().nodename}\n".encode())
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
