"""Local copies of files on S3. A copy is named after the file's ETag, so one that was replaced is fetched again."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from pipetune.general_util.errors import PipetuneError

from .retry import with_retries
from .s3 import S3Folder

Versions = dict[str, tuple[int, str]]
"""Each file's size and ETag."""


def digest(*parts: object) -> str:
    """A name for a cache entry. Changing this function would orphan every user's cache."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def entry_name(folder: S3Folder, name: str, versions: Versions) -> str:
    return digest(f"{folder}/{name}", *versions[name])


def fetch_missing(folder: S3Folder, copies: Mapping[str, Path], versions: Versions, scratch: Path) -> None:
    """Downloads each missing file, in its listed version, to its path in `copies`, via `scratch` on the same disk."""
    if all(copy.exists() for copy in copies.values()):
        return
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{scratch}.lock"):  # the ranks of a host fetch it once
        missing = [name for name, copy in copies.items() if not copy.exists()]
        if not missing:
            return
        shutil.rmtree(scratch, ignore_errors=True)  # a killed process may have left it

        def keep(names: list[str], listed: Versions) -> None:
            for name in names:
                if listed.get(name) != versions[name]:
                    raise PipetuneError(f"{folder}/{name} was replaced while it was being read. Try again.")
                with (scratch / name).open("rb") as file:
                    os.fsync(file.fileno())
                copies[name].parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).replace(copies[name])

        try:
            folder.download_with_retries(missing, scratch)
        except PipetuneError:
            if arrived := [name for name in missing if (scratch / name).is_file()]:
                with suppress(PipetuneError):  # the first failure says more
                    keep(arrived, folder.versions_of(arrived))
            raise
        else:
            keep(missing, with_retries(lambda: folder.versions_of(missing)))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
