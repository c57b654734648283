"""Checking a run's S3 permissions before it depends on them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipetune.general_util.errors import PipetuneError, UserError

from .s3 import S3Folder
from .s3_errors import KMS_REMEDY

_CONTENT = b"pipetune"


@contextmanager
def probe_file(folder: S3Folder, name: str) -> Iterator[str | None]:
    """Writes a small file, reads it back, and deletes it on leaving. Yields a warning about the bucket, or None."""
    folder.read(name)  # fails fast, and with the clearest message
    version = folder.write(name, _CONTENT)
    try:
        _read_back(folder, name)
        yield version and (
            f"The bucket {folder.bucket} keeps versions, so removing old checkpoints frees no space. Give it a "
            "lifecycle rule that expires noncurrent versions, such as launch/aws/lifecycle.json."
        )
    except PipetuneError:
        with suppress(PipetuneError):  # the first failure says more
            folder.delete([name])
        raise
    folder.delete([name])


def _read_back(folder: S3Folder, name: str) -> None:
    """Reads the probe's file. Only reading a file that exists shows that the permission to decrypt is missing."""
    try:
        content = folder.read(name)
    except UserError as error:
        if KMS_REMEDY in str(error):
            raise
        raise UserError(f"{error} The file was written, but cannot be read back. {KMS_REMEDY}") from error
    if content != _CONTENT:
        raise PipetuneError(f"{folder}/{name} was written, but did not come back as it was.")
