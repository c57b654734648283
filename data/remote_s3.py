"""Data on S3: an object, a prefix or a glob. Copies are kept by ETag, so only what has changed is fetched again."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

from filelock import FileLock

from ..general_util.errors import PipetuneError, UserError
from ..general_util.s3 import S3Folder
from .listing import Listing, choose, matches_glob

Versions = dict[str, tuple[int, str]]


def list_s3(key: str, address: str, cache: Path) -> Listing:
    bucket, _, wanted = address.removeprefix("s3://").partition("/")
    fixed = re.split(r"[*?\[]", wanted, maxsplit=1)[0]
    parent, _, start = fixed.rpartition("/")
    folder = S3Folder(f"s3://{bucket}/{parent}")
    wanted = wanted[len(fixed) - len(start) :]
    versions = {name: version for name, version in folder.versions(start).items() if name and not name.endswith("/")}
    inside = wanted.rstrip("/") + "/" if wanted else ""
    notes: list[str] = []
    if wanted in versions:  # before globbing: a real name may hold [ or *
        names = [wanted]
    elif children := [name.removeprefix(inside) for name in versions if name.startswith(inside)]:
        children, notes = choose(key, address, children, in_folder=True)
        names = [inside + name for name in children]
    elif matches := [name for name in versions if matches_glob(name.split("/"), wanted.split("/"))]:
        names, notes = choose(key, address, matches, in_folder=False)
    else:
        raise UserError(f"{key}: no object matches {address}. Check the name.")
    copies = {name: cache / _digest(f"{folder}/{name}", *versions[name]) for name in names}
    try:
        _fetch(folder, copies, versions, cache)
    except OSError as error:
        raise UserError(
            f"Cannot keep {address} in {cache}: {error.strerror}. Set cache_dir to another folder."
        ) from error
    return Listing([(copies[name], f"{folder}/{name}") for name in names], notes)


def _fetch(folder: S3Folder, copies: dict[str, Path], versions: Versions, cache: Path) -> None:
    if all(copy.exists() for copy in copies.values()):
        return
    cache.mkdir(parents=True, exist_ok=True)
    scratch = cache / f".{_digest(folder.address)}"
    with FileLock(f"{scratch}.lock"):  # the ranks of a host fetch it once
        missing = [name for name, copy in copies.items() if not copy.exists()]
        if not missing:
            return
        shutil.rmtree(scratch, ignore_errors=True)  # of a process that was killed
        try:
            folder.download(missing, scratch)
            now = folder.versions_of(missing)
            for name in missing:
                if now.get(name) != versions[name]:
                    raise PipetuneError(f"{folder}/{name} was replaced while it was being fetched. Try again.")
                with (scratch / name).open("rb") as file:
                    os.fsync(file.fileno())
                (scratch / name).replace(copies[name])
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
