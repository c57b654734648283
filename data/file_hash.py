"""A file's SHA-256 hash, cached until the file's size, timestamps or inode change."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipetune.general_util.files import write_atomically

NAME_CHARACTERS = 40  # a cache file is named by this many hexadecimal digits of a hash
MIN_REMEMBERED_BYTES = 1 << 20
# Timestamps advance in ticks, of two seconds at worst. A second write within a tick would leave the stamp as it is.
SETTLED_NS = 3 * 10**9


class Stamp(NamedTuple):
    """The parts of a file's status that change when it is written. Times are in nanoseconds."""

    size: int
    modified: int
    changed: int  # ctime, which no program can set back
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def is_settled(self) -> bool:
        """Whether the last write is so long ago that another one would change the timestamps."""
        return self.changed > 0 and max(self.modified, self.changed) < time.time_ns() - SETTLED_NS


def content_digest(path: Path, folder: Path) -> tuple[str, Stamp]:
    """The file's hash and its stamp. Large files' hashes are cached in `folder`."""
    with path.open("rb") as file:  # NFS refreshes a file's attributes on open(), but not on stat()
        stamp = Stamp.of(os.fstat(file.fileno()))
        if stamp.size < MIN_REMEMBERED_BYTES or not stamp.is_settled():
            return hashlib.file_digest(file, "sha256").hexdigest(), stamp
        record = folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:NAME_CHARACTERS]
        with suppress(OSError, ValueError, TypeError):
            digest, *known = json.loads(record.read_bytes())
            if Stamp(*known) == stamp:
                return digest, stamp
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    # After a write during the hashing the stamp never matches again. A read-only cache only costs time.
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        write_atomically(record, json.dumps([digest, *stamp]).encode())
    return digest, stamp
