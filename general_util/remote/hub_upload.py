"""Uploading a model's folder to the Hugging Face hub, as one commit."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token

from pipetune.general_util.errors import UserError

from . import hub_http
from .hub import UNREACHABLE, is_hub_id, request_failure
from .retry import with_retries

T = TypeVar("T")


class HubUpload:
    """A model repository to upload to. Making one checks the name and that there is a token, with no request."""

    def __init__(self, repo: str, public: bool = False) -> None:
        if not (isinstance(repo, str) and is_hub_id(repo) and "/" in repo and "@" not in repo):
            raise UserError(f"--push needs a repository's name, as OWNER/NAME, not {repo!r}.")
        if not (token := get_token()):
            raise UserError("--push needs a token with write access. Set HF_TOKEN, or run `hf auth login`.")
        self.repo, self._public, self._api = repo, public, HfApi(token=token)

    def prepare(self) -> None:
        """Creates the repository, or checks that the token may write to it and that it is as visible as was asked."""

        def find() -> Any:
            try:
                return self._api.model_info(self.repo)
            except errors.RepositoryNotFoundError:
                return None

        if (info := self._ask(find)) is None:
            self._ask(lambda: self._api.create_repo(self.repo, private=not self._public, exist_ok=True))
        elif not info.private and not self._public:
            raise UserError(f"{self.repo} exists and is public. Add --public to publish there, or give another name.")
        elif info.private and self._public:
            raise UserError(f"{self.repo} exists and is private. Remove --public, or make it public on its hub page.")
        else:
            self._ask(lambda: self._api.auth_check(self.repo, write=True))

    def send(self, files: Mapping[str, Path | bytes], outdated: Sequence[str]) -> None:
        """Commits the files. The same commit removes the repository's others that match a pattern in `outdated`."""

        def commit() -> None:
            others = sorted(set(self._api.list_repo_files(self.repo)) - files.keys())
            stale = [name for name in others if "/" not in name and any(fnmatchcase(name, each) for each in outdated)]
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *additions]
            self._api.create_commit(self.repo, operations, commit_message="Upload a model with pipetune")

        self._ask(commit)

    def _ask(self, call: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                with hub_http.watched():
                    return call()
            # The library reports a failed transfer as a RuntimeError, and a refused file or card as a ValueError.
            except (*UNREACHABLE, OSError, RuntimeError, ValueError) as error:
                raise self._explain(error) from error

        return with_retries(attempt)

    def _explain(self, error: BaseException) -> Exception:
        failed = f"Cannot push to {self.repo}"
        cause = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            return UserError(
                f"{failed} (HTTP {status}). Check that the token is valid and may write there, and your quota."
            )
        if status in (400, 402, 413, 422):  # These come again at each retry.
            return UserError(f"{failed} (HTTP {status}): {getattr(cause, 'server_message', None) or 'it was refused'}")
        return request_failure(failed, cause)
