"""Reading single tensors from a checkpoint or from shards."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipetune.general_util.distributed import Channel
from pipetune.general_util.errors import UserError

from .manifest import MANIFEST, Damaged, Manifest


class StoredFolder:
    """A folder of safetensors files.

    With a manifest, each file is verified when it is first used. Without one, the caller has verified them.
    """

    def __init__(self, folder: Path, names: set[str], manifest: Manifest | None = None) -> None:
        self.folder = folder
        self.names = names
        self._manifest = manifest
        self._checked: set[str] = set()

    @classmethod
    def open(cls, folder: Path, channel: Channel) -> "StoredFolder":
        """Opens a folder by the manifest that any rank finds. Collective, since each host may hold only a part."""
        path = folder / MANIFEST
        content = next(filter(None, channel.gather(path.read_bytes() if path.is_file() else None)), None)
        if content is None:
            raise UserError(f"{folder} is neither a complete checkpoint nor shards: it has no {MANIFEST}.")
        manifest = Manifest.parse(content, str(folder))
        return cls(folder, set(manifest.files), manifest)

    def json(self, name: str, channel: Channel) -> Any:
        """The content of a JSON file, from any rank that has it. Collective."""
        own = self._path(name).read_bytes() if (self.folder / name).is_file() else None
        content = next(filter(None, channel.gather(own)), None)
        if content is None:
            raise Damaged(f"{self.folder / name} is missing.")
        return json.loads(content)

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        if name not in self.names:
            return {}
        with self._open(name) as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118

    def tensor(self, name: str, key: str) -> Tensor:
        with self._open(name) as file:
            return file.get_tensor(key)

    def _open(self, name: str) -> Any:
        try:
            return safe_open(self._path(name), "pt")
        except SafetensorError as error:
            raise Damaged(f"{self.folder / name} cannot be read: {error}") from error

    def _path(self, name: str) -> Path:
        if self._manifest and name not in self._checked:
            self._manifest.verify(self.folder, [name])
            self._checked.add(name)
        return self.folder / name
