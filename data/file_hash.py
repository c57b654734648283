"""The hash of a file's bytes, remembered for as long as the file system vouches that they are the same."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipetune.general_util.files import write_atomically

MIN_REMEMBERED_BYTES = 1 << 20
# Timestamps advance in ticks, of two seconds at worst. A second write within a tick would leave the stamp as it is.
SETTLED_NS = 3 * 10**9


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int  # ctime, which no program can set back
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def is_settled(self) -> bool:
        return self.changed > 0 and max(self.modified, self.changed) < time.time_ns() - SETTLED_NS


def content_digest(path: Path, folder: Path) -> tuple[str, Stamp]:
    """`folder` keeps what is remembered."""
    with path.open("rb") as file:  # not stat(): NFS refreshes a file's attributes when it is opened
        stamp = Stamp.of(os.fstat(file.fileno()))
        if stamp.size < MIN_REMEMBERED_BYTES or not stamp.is_settled():
            return hashlib.file_digest(file, "sha256").hexdigest(), stamp
        note = folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:40]
        with suppress(OSError, ValueError, TypeError):
            digest, *known = json.loads(note.read_bytes())
            if Stamp(*known) == stamp:
                return digest, stamp
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    # After a write during the hashing the stamp never matches again. A read-only cache only costs time.
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        write_atomically(note, json.dumps([digest, *stamp]).encode())
    return digest, stamp
