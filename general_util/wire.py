"""Python values as bytes, for messages among the ranks. Unlike a pickle, a message cannot make its reader run code.

The format is MessagePack. What that lacks is an array of a tag, which is an extension type, and the value's parts. A
class is looked up among pipetune's modules that are loaded already, and its instance is filled in with no call of its
constructor.
"""

import dataclasses
import functools
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch

from .errors import PipetuneError

_TEXT_ERRORS = "surrogatepass"  # A path may have bytes that are not UTF-8.
_NUMBER_KINDS = "biufc"  # of NumPy's dtypes. An array of objects would be an array of addresses.
_TORCH_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class _Tag(IntEnum):
    TUPLE, SET, FROZENSET, COUNTER, DICT, RANGE, LONG_INTEGER, PATH = range(8)
    ARRAY, NUMPY_SCALAR, TENSOR, DTYPE, DEVICE = range(8, 13)
    CLASS, INSTANCE, REPEAT = range(13, 16)


_TAGS = tuple(_Tag)
_EXTENSIONS = tuple(msgpack.ExtType(tag.value, b"") for tag in _TAGS)


def encode(value: Any) -> bytes:
    """Takes plain data, paths, arrays, tensors, and pipetune's own dataclasses, NamedTuples, enums and errors.

    Tensors arrive on the CPU, and mappings but Counters as dicts. Of a dataclass, only the fields travel. Any other
    type raises a TypeError.
    """
    return msgpack.packb(value, default=_Writer().tagged, strict_types=True, unicode_errors=_TEXT_ERRORS)


def decode(message: bytes | bytearray | memoryview) -> Any:
    try:
        return msgpack.unpackb(
            message,
            ext_hook=lambda code, data: _TAGS[code],
            list_hook=_Reader().untagged,
            strict_map_key=False,
            unicode_errors=_TEXT_ERRORS,
        )
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise PipetuneError(f"A message from another rank cannot be read: {error!r}.") from error


class _Writer:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # by id, so that a class or an instance is sent once
        self._numbered: list[Any] = []  # keeps those ids in use

    def tagged(self, value: Any) -> list[Any]:
        if (number := self._numbers.get(id(value))) is not None:
            return [_EXTENSIONS[_Tag.REPEAT], number]
        if isinstance(value, type) and _is_ours(value):
            return [_EXTENSIONS[_Tag.CLASS], self._number(value), value.__module__, value.__qualname__]
        kind: type = type(value)
        if _is_ours(kind):
            return [_EXTENSIONS[_Tag.INSTANCE], self._number(value), kind, *_parts(value, kind)]
        tag, *parts = _library_parts(value)
        return [_EXTENSIONS[tag], *parts]

    def _number(self, value: Any) -> int:
        self._numbers[id(value)] = number = len(self._numbered)
        self._numbered.append(value)
        return number


class _Reader:
    def __init__(self) -> None:
        self._numbered: dict[int, Any] = {}

    def untagged(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not _Tag:
            return items
        tag, *parts = items
        if build := _LIBRARY_BUILDERS.get(tag):
            return build(*parts)
        if tag is _Tag.REPEAT:
            return self._numbered[parts[0]]
        if tag is _Tag.CLASS:
            return self._numbered.setdefault(parts[0], _loaded_class(*parts[1:]))
        return self._numbered.setdefault(parts[0], _instance(parts[1], parts[2:]))


# pipetune's own classes.


@functools.cache
def _is_ours(kind: type) -> bool:
    """Whether it is a class of data, at the top of one of pipetune's modules. That module may run as __main__."""
    spec = getattr(sys.modules.get(kind.__module__), "__spec__", None)
    is_data = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | Enum | PipetuneError)
    return is_data and spec is not None and spec.name.startswith("pipetune.") and "." not in kind.__qualname__


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def _loaded_class(module: str, name: str) -> type:
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(found, type) and _is_ours(found)):
        raise ValueError(f"{module}.{name} is not among pipetune's classes of data that this rank has loaded")
    return found


def _parts(value: Any, kind: Any) -> list[Any]:
    if isinstance(value, Enum):
        return [value.name]
    if isinstance(value, PipetuneError):
        return [str(value)]
    if isinstance(value, tuple):
        return list(value)
    return [getattr(value, name) for name in _field_names(kind)]


def _instance(kind: Any, parts: list[Any]) -> Any:
    if not (isinstance(kind, type) and _is_ours(kind)):
        raise ValueError(f"{kind!r} is not one of pipetune's classes of data")
    if issubclass(kind, Enum):
        return kind[parts[0]]
    if issubclass(kind, PipetuneError):
        return Exception.__new__(kind, *parts)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    instance: Any = object.__new__(kind)
    for name, part in zip(_field_names(instance.__class__), parts, strict=True):
        object.__setattr__(instance, name, part)  # It may be frozen.
    return instance


# The types of Python, NumPy and torch.

_COLLECTIONS: dict[type, _Tag] = {tuple: _Tag.TUPLE, torch.Size: _Tag.TUPLE, set: _Tag.SET, frozenset: _Tag.FROZENSET}


def _library_parts(value: Any) -> tuple[Any, ...]:
    """The value's tag, and the arguments of that tag's builder."""
    if (tag := _COLLECTIONS.get(type(value))) is not None:
        return tag, *value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMBER_KINDS:
        tag = _Tag.ARRAY if isinstance(value, np.ndarray) else _Tag.NUMPY_SCALAR
        return tag, value.dtype.str, list(value.shape), value.tobytes()
    if isinstance(value, torch.Tensor):
        dense = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().flatten())
        return _Tag.TENSOR, str(value.dtype), list(value.shape), dense.view(torch.uint8).numpy().tobytes()
    if isinstance(value, torch.dtype):
        return _Tag.DTYPE, str(value)
    if isinstance(value, torch.device):
        return _Tag.DEVICE, str(value)
    if isinstance(value, Path):
        return _Tag.PATH, str(value)
    if type(value) is Counter:
        return _Tag.COUNTER, dict(value)
    if isinstance(value, Mapping):
        return _Tag.DICT, dict(value)
    if type(value) is range:
        return _Tag.RANGE, value.start, value.stop, value.step
    if type(value) is int:  # MessagePack's have 64 bits.
        return _Tag.LONG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True)
    raise TypeError(
        f"A message among the ranks cannot hold a {type(value).__module__}.{type(value).__qualname__}. Send plain "
        "data, or a dataclass or NamedTuple from the top of one of pipetune's modules."
    )


def _array(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    if np.dtype(dtype).kind not in _NUMBER_KINDS:
        raise ValueError(f"{dtype} is not a type of numbers")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _tensor(dtype: str, shape: list[int], data: bytes) -> torch.Tensor:
    if not data:  # torch reads no empty buffer.
        return torch.empty(0, dtype=_TORCH_DTYPES[dtype], device="cpu").reshape(shape)
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(_TORCH_DTYPES[dtype]).reshape(shape)


_LIBRARY_BUILDERS: dict[_Tag, Callable[..., Any]] = {
    _Tag.TUPLE: lambda *items: items,
    _Tag.SET: lambda *items: set(items),
    _Tag.FROZENSET: lambda *items: frozenset(items),
    _Tag.COUNTER: Counter,
    _Tag.DICT: dict,
    _Tag.RANGE: range,
    _Tag.LONG_INTEGER: lambda data: int.from_bytes(data, signed=True),
    _Tag.PATH: Path,
    _Tag.ARRAY: _array,
    _Tag.NUMPY_SCALAR: lambda *parts: _array(*parts)[()],
    _Tag.TENSOR: _tensor,
    _Tag.DTYPE: _TORCH_DTYPES.__getitem__,
    _Tag.DEVICE: torch.device,
}
