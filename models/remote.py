"""A model's files on the Hugging Face hub or on S3, fetched one by one as they are needed."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import httpx, validate_repo_id

from ..general_util.errors import PipetuneError, UserError
from ..general_util.files import write_atomically
from ..general_util.s3 import S3Folder, stays_inside
from .files import Header, ModelFiles, list_folder, parse_header
from .naming import CONFIG

UNREACHABLE = (httpx.HTTPError, errors.OfflineModeIsEnabled)


def is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name.partition("@")[0])
    except errors.HFValidationError:
        return False
    return True


class HubFiles(ModelFiles):
    """`owner/model` or `owner/model@revision`. All files come from one commit, through the hub's own cache."""

    remote = True

    def __init__(self, name: str, cache: Path) -> None:
        self.where = name
        self._repo, _, revision = name.partition("@")
        self._api = HfApi()
        with self._asking():
            self.commit = self._resolve(revision or None)
            try:
                self.names = frozenset(self._api.list_repo_files(self._repo, revision=self.commit))
            except UNREACHABLE:
                if (config := self._cached(CONFIG) or self._cached("adapter_config.json")) is None:
                    raise
                self.names, self.fully_listed = list_folder(config.parent), False
        self._headers = cache / self.commit

    def path(self, name: str) -> Path:
        with self._asking(name):
            return self._cached(name) or Path(hf_hub_download(self._repo, name, revision=self.commit))

    def header(self, name: str) -> Header:
        if self._cached(name):
            return super().header(name)
        # Kept, so that a host which never needed the file itself can start again offline.
        kept = self._headers / f"{_digest(name)}.json"
        with self._asking(name):
            if not kept.exists():
                tensors = self._api.parse_safetensors_file_metadata(self._repo, name, revision=self.commit).tensors
                header = {key: {"dtype": tensor.dtype, "shape": tensor.shape} for key, tensor in tensors.items()}
                kept.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(kept, json.dumps(header).encode())
            return json.loads(kept.read_bytes())

    def _resolve(self, revision: str | None) -> str:
        try:
            return self._api.resolve_revision(self._repo, revision=revision).resolved
        except errors.HfHubHTTPError:  # as in transformers, a cached model needs no token and outlasts a rate limit
            with contextlib.suppress(errors.RevisionResolutionError):
                return self._api.resolve_revision(self._repo, revision=revision, local_files_only=True).resolved
            raise

    def _cached(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self._repo, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    @contextlib.contextmanager
    def _asking(self, name: str | None = None) -> Iterator[None]:
        wanted = self.describe(name) if name else self.where
        try:
            yield
        except errors.GatedRepoError as error:
            raise UserError(f"{self.where} is gated. Ask for access on its hub page, and set HF_TOKEN.") from error
        except errors.RepositoryNotFoundError as error:
            raise UserError(
                f"{self.where} is neither a folder nor a model on the hub. Check the name; a private model needs "
                "HF_TOKEN."
            ) from error
        except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
            raise UserError(f"The hub has no {wanted}. Check the name and the revision.") from error
        except errors.SafetensorsParsingError as error:
            raise UserError(f"{wanted} on the hub is not a safetensors file.") from error
        except (*UNREACHABLE, errors.RevisionResolutionError, OSError) as error:
            # Only the error's kind: its text may hold a signed download address.
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            reason = f"HTTP {status}" if status else getattr(cause, "strerror", None) or type(cause).__name__
            failed = f"{wanted} is {'' if name else 'not a folder, is '}not in the hub's cache and cannot be fetched"
            if isinstance(cause, errors.OfflineModeIsEnabled):
                raise UserError(f"{failed} while HF_HUB_OFFLINE is set. Check the name, or unset it.") from error
            if status in (401, 403, 404):
                raise UserError(f"{failed} ({reason}). Check the name and HF_TOKEN.") from error
            raise PipetuneError(f"{failed} ({reason}).") from error


class S3Files(ModelFiles):
    """Copies are kept by ETag, so a file that was replaced on S3 is fetched again."""

    remote = True

    def __init__(self, address: str, cache: Path) -> None:
        self._folder = S3Folder(address)
        self._cache = cache
        self._versions = self._folder.versions()
        self.where = self._folder.address
        self.names = frozenset(filter(stays_inside, self._versions))

    def path(self, name: str) -> Path:
        if name not in self.names:
            raise UserError(f"{self.describe(name)} does not exist.")
        path = self._copy(name)
        if path.exists():
            return path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent / ".lock"):  # the ranks of a host fetch it once
                if not path.exists():
                    self._fetch(name, path)
        except OSError as error:
            raise PipetuneError(
                f"Cannot keep {self.describe(name)} in {self._cache}: {error.strerror}. Set cache_dir to another disk."
            ) from error
        return path

    def header(self, name: str) -> Header:
        if name not in self.names or self._copy(name).exists():
            return super().header(name)
        return parse_header(partial(self._folder.read_part, name), self._versions[name][0], self.describe(name))

    def _copy(self, name: str) -> Path:
        return self._cache / _digest(self.describe(name), *self._versions[name]) / name

    def _fetch(self, name: str, path: Path) -> None:
        for abandoned in path.parent.glob(".fetch-*"):  # by a process that was killed
            shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix=".fetch-", dir=path.parent) as scratch:
            self._folder.download([name], Path(scratch))
            if self._folder.versions().get(name) != self._versions[name]:
                raise PipetuneError(f"{self.describe(name)} was replaced while the model was being read. Try again.")
            with Path(scratch, name).open("rb") as file:
                os.fsync(file.fileno())
            Path(scratch, name).replace(path)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
