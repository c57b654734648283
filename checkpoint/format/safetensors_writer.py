"""Writing one file of a checkpoint, durably and with its checksum.

safetensors' own writer gives no checksum, so each file would be read a second time, and it refuses tensors that
overlap. The format is a JSON header and the tensors' bytes; reading is left to the library.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from pipetune.general_util.errors import PipetuneError

from .manifest import FileEntry

Content = bytes | dict[str, torch.Tensor]

_LENGTH_BYTES = 8  # of the integer before the header, which gives the header's length
_ALIGNMENT_BYTES = 8
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure of the disk into a plain message."""
    try:
        yield
    except OSError as error:
        raise PipetuneError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_file(path: Path, content: Content) -> FileEntry:
    digest, size = hashlib.sha256(), 0
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for data in [content] if isinstance(content, bytes) else _safetensors(content):
                size += file.write(data)
                digest.update(data)
            file.flush()
            os.fsync(file.fileno())
    return FileEntry(size, digest.hexdigest())


def header_entry(tensor: torch.Tensor, offset: int) -> dict[str, object]:
    return {
        "dtype": _DTYPES[tensor.dtype],
        "shape": list(tensor.shape),
        "data_offsets": [offset, offset + tensor.nbytes],
    }


def encode_header(entries: dict[str, dict[str, object]], size: int = 0) -> bytes:
    """All that precedes the tensors' bytes, padded to at least `size` bytes."""
    encoded = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    encoded = encoded.ljust(size - _LENGTH_BYTES)
    encoded += b" " * (-len(encoded) % _ALIGNMENT_BYTES)
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def bytes_of(tensor: torch.Tensor) -> bytes | memoryview:
    if not (count := tensor.numel()):
        return b""
    # A contiguous tensor of one element may have any stride, so as_strided sets it.
    return tensor.detach().cpu().contiguous().as_strided((count,), (1,)).view(torch.uint8).numpy().data


def _safetensors(tensors: dict[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    # The widest types go first, so that every tensor is aligned when the file is mapped.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    entries, offset = {}, 0
    for name in names:
        entries[name] = header_entry(tensors[name], offset)
        offset += tensors[name].nbytes
    yield encode_header(entries)
    for name in names:
        yield bytes_of(tensors[name])
