"""Reading one stored tensor at a time, from safetensors or torch.save files."""

import json
import pickle
import zipfile
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pipetune.general_util.errors import UserError
from pipetune.general_util.text import some_of
from pipetune.models.arch.param_names import CONFIG, INDEX, Shape
from pipetune.models.arch.param_spec import Slice
from pipetune.models.arch.stored_names import Pieces, stored_names
from pipetune.models.formats.nf4 import QuantizedWeight

from .files import ModelFiles, unreadable_weights
from .finite import check_finite

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ROTARY_BUFFER = "rotary_emb.inv_freq"  # old versions saved it; it follows from the config
QUANT_STATE = ".quant_state.bitsandbytes__"  # and then nf4 or fp4
QUANT_TENSORS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
ENTRY_POINTS = ["model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"]  # transformers' order


class TensorLocation(NamedTuple):
    file: str
    key: str


class TensorInfo(NamedTuple):
    shape: Shape
    dtype: torch.dtype | str  # a name, for the types that cannot be trained


class Weights:
    """Where each parameter is stored, by our name for it."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.places: dict[str, TensorLocation] = {}
        self.pieces: dict[str, Pieces] = {}
        """The keys that hold each parameter in Hugging Face files. `places` has the first of them."""
        self.holders: dict[str, str] = {}
        """The file of each key."""
        self.others: list[str] = []
        """The keys that pass through untrained."""
        self.states: dict[str, list[str]] = {}
        """For each key that holds 4-bit numbers, the keys of its scales and settings."""
        self._contents: dict[str, dict[str, TensorInfo]] = {}

    def contents(self, file: str) -> dict[str, TensorInfo]:
        if file not in self._contents:
            if file.endswith(".safetensors"):
                self._contents[file] = {
                    key: TensorInfo(tuple(entry["shape"]), FLOAT_TYPES.get(entry["dtype"]) or entry["dtype"])
                    for key, entry in self.files.header(file).items()
                }
            else:
                self._contents[file] = {key: _describe(tensor) for key, tensor in self._map(file).items()}
        return self._contents[file]

    def stored(self, name: str) -> TensorInfo:
        first = self._unpacked_info(self.places[name])
        if not (pieces := self._stacked(name)):
            return first
        for key in pieces.keys:
            if (other := self._unpacked_info(self._location(key))) != first or len(first.shape) != 2:
                raise UserError(
                    f"{key} in {self.files.describe(self.holders[key])} is {other.dtype} {list(other.shape)}, and "
                    f"{pieces.keys[0]} is {first.dtype} {list(first.shape)}. Experts must be like matrices."
                )
        rows, columns = first.shape
        return TensorInfo((len(pieces.keys) // pieces.per_expert, pieces.per_expert * rows, columns), first.dtype)

    def files_of(self, name: str) -> set[str]:
        pieces = self._stacked(name)
        keys = pieces.keys if pieces else [self.places[name].key]
        further = (*keys[1:], *(each for key in keys for each in self.states.get(key, ())))
        return {self.places[name].file, *(self.holders[key] for key in further)}

    def is_quantized(self, name: str) -> bool:
        return self.places[name].key in self.states

    def read_quantized(
        self, name: str, part: Slice | None, device: torch.device, dtype: torch.dtype
    ) -> QuantizedWeight:
        """A weight that is stored in 4 bits, as it is. Only experts can be read in part."""
        pieces, shape = self._stacked(name), self.stored(name).shape
        matrices = list(map(self._with_state, pieces.within(part) if pieces else [self.places[name].key]))
        return QuantizedWeight.from_files(matrices, (part.length, *shape[1:]) if part else shape, device, dtype)

    def read_other(self, key: str) -> torch.Tensor:
        """A tensor that passes through, whatever it holds. One in 4 bits is dequantised, as the text model's are."""
        if key not in self.states:
            return self._read(self._location(key), None)
        shape, dtype = self.other_info(key)
        assert isinstance(dtype, torch.dtype)
        return QuantizedWeight.from_files([self._with_state(key)], shape, torch.device("cpu"), dtype).dense()

    def other_info(self, key: str) -> TensorInfo:
        return self._unpacked_info(self._location(key))

    def _with_state(self, key: str) -> dict[str, torch.Tensor]:
        keys = (key, *self.states.get(key, ()))
        return {each[len(key) + 1 :]: self._read(self._location(each), None) for each in keys}

    def read(self, name: str, part: Slice | None = None) -> torch.Tensor:
        """The tensor, or only a part of it, in memory of its own, and finite."""
        pieces = self._stacked(name)
        if self.is_quantized(name):
            dtype = self.stored(name).dtype
            assert isinstance(dtype, torch.dtype)
            tensor = self.read_quantized(name, part, torch.device("cpu"), dtype).dense()
        else:
            tensor = self._stack(name, pieces, part) if pieces else self._read(self.places[name], part)
        if tensor.dtype in FLOAT_TYPES.values():  # the callers refuse the other types by name
            check_finite(tensor, self.describe(name), "These weights are broken: use another copy or checkpoint.")
        return tensor

    def describe(self, name: str) -> str:
        return f"{name} in {self.files.describe(self.places[name].file)}"

    def _location(self, key: str) -> TensorLocation:
        return TensorLocation(self.holders[key], key)

    def _info(self, location: TensorLocation) -> TensorInfo:
        file, key = location
        if key not in self.contents(file):
            raise UserError(f"{self.files.describe(file)} should hold {key} but does not. Fetch or copy it again.")
        return self.contents(file)[key]

    def _unpacked_info(self, location: TensorLocation) -> TensorInfo:
        """A 4-bit matrix has its shape and its original dtype in a tensor of JSON."""
        if location.key not in self.states:
            return self._info(location)
        key = next(key for key in self.states[location.key] if QUANT_STATE in key)
        try:
            state = json.loads(self._read(self._location(key), None).numpy().tobytes())
            return TensorInfo(tuple(state["shape"]), getattr(torch, state["dtype"]))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{key} in {self.files.describe(self.holders[key])} is damaged. Fetch it again.") from error

    def _stacked(self, name: str) -> Pieces | None:
        """The experts' matrices, unless `places` has since been pointed at a whole tensor."""
        pieces = self.pieces.get(name)
        return pieces if pieces and pieces.per_expert and self.places[name].key == pieces.keys[0] else None

    def _stack(self, name: str, pieces: Pieces, part: Slice | None) -> torch.Tensor:
        """Reads only the experts in `part`, and so fetches only their files."""
        keys = pieces.within(part)
        (_, rows, columns), dtype = self.stored(name)
        assert isinstance(dtype, torch.dtype)
        stacked = torch.empty(len(keys), rows // pieces.per_expert, columns, dtype=dtype, device="cpu")
        for place, key in zip(stacked, keys, strict=True):
            place.copy_(self._read(self._location(key), None))
        return stacked.view(-1, rows, columns)

    def _read(self, location: TensorLocation, part: Slice | None) -> torch.Tensor:
        """No file stays mapped: mapped pages would count as resident."""
        file, key = location
        path = self.files.path(file)
        self._info(location)
        if not file.endswith(".safetensors"):
            mapped = self._map(file)[key].detach()
            return part.of(mapped).contiguous() if part else mapped.clone(memory_format=torch.contiguous_format)
        try:
            with safe_open(path, framework="pt", backend="mmap" if part else "pread") as tensors:  # pread reads all
                return part.of(tensors.get_slice(key)) if part else tensors.get_tensor(key)
        except SafetensorError as error:
            raise unreadable_weights(self.files.describe(file), b"", error) from error

    def _map(self, file: str) -> dict[str, torch.Tensor]:
        path, where = self.files.path(file), self.files.describe(file)
        with path.open("rb") as opened:
            start = opened.read(8)
        zipped = zipfile.is_zipfile(path)
        if not zipped and not start.startswith(b"\x80"):  # before version 1.6, torch wrote a bare pickle
            raise unreadable_weights(where, start, "it is not a whole PyTorch file")
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{where} holds more than tensors, and loading it could run code. Save the model as safetensors."
            ) from error
        except (RuntimeError, EOFError, OSError, ValueError) as error:
            raise unreadable_weights(where, start, str(error).partition("\n")[0]) from error
        if not isinstance(content, dict):
            raise UserError(f"{where} is not a state dict. Save the model with save_pretrained.")
        return {key: value for key, value in content.items() if isinstance(value, torch.Tensor)}


def _describe(tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(tuple(tensor.shape), tensor.dtype if tensor.dtype in FLOAT_TYPES.values() else str(tensor.dtype))


def hugging_face_weights(files: ModelFiles) -> Weights | None:
    """The weights that `from_pretrained` would choose among these files, if any."""
    entry = next((name for name in ENTRY_POINTS if name in files.names), None)
    if entry is None:
        return None
    weights = Weights(files)
    holders = read_index(files, entry) if entry.endswith(".json") else dict.fromkeys(weights.contents(entry), entry)
    weights.holders = {key: file for key, file in holders.items() if not key.endswith(ROTARY_BUFFER)}
    names = stored_names(files.json(CONFIG), files.describe(CONFIG))
    for key in (key for key in weights.holders if QUANT_STATE in key):
        stem = key.partition(QUANT_STATE)[0]
        weights.states[stem] = [key, *(f"{stem}.{end}" for end in QUANT_TENSORS if f"{stem}.{end}" in weights.holders)]
    of_states = {key for keys in weights.states.values() for key in keys}
    weights.pieces = names.find(weights.holders.keys() - of_states)
    weights.places = {name: weights._location(pieces.keys[0]) for name, pieces in weights.pieces.items()}
    taken = of_states.union(*(pieces.keys for pieces in weights.pieces.values()))
    for key in (key for key in weights.holders if key not in taken):
        if names.passes_through(key):
            weights.others.append(key)
        else:  # The source refuses it, unless model_overrides has made a place for it.
            weights.places[names.ours(names.renamed(key)) or key] = weights._location(key)
    return weights


def read_index(files: ModelFiles, index: str) -> dict[str, str]:
    holders = files.json(index).get("weight_map")
    if not isinstance(holders, dict) or not all(isinstance(file, str) for file in holders.values()):
        raise UserError(f"{files.describe(index)} has no weight_map of names to files. Fetch or copy it again.")
    if files.fully_listed and (missing := sorted(set(holders.values()) - files.names)):
        raise UserError(f"{files.where} lacks {some_of(missing)}, which {index} lists. Fetch or copy the whole model.")
    return holders
