"""Reading one stored tensor at a time, from safetensors or torch.save files."""

import pickle
import zipfile
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pipetune.general_util.errors import UserError
from pipetune.general_util.text import some_of
from pipetune.models.arch.param_names import HEAD, INDEX, Shape
from pipetune.models.arch.param_spec import Slice

from .files import ModelFiles, unreadable_weights
from .finite import check_finite

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ROTARY_BUFFER = "rotary_emb.inv_freq"  # old versions saved it; it follows from the config
ENTRY_POINTS = ["model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"]  # transformers' order


class TensorLocation(NamedTuple):
    file: str
    key: str


class TensorInfo(NamedTuple):
    shape: Shape
    dtype: torch.dtype | str  # a name, for the types that cannot be trained


class Weights:
    """Where each parameter is stored, by its name in the family's ForCausalLM class."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.places: dict[str, TensorLocation] = {}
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
        file, key = self.places[name]
        if key not in self.contents(file):
            raise UserError(f"{self.files.describe(file)} should hold {key} but does not. Fetch or copy it again.")
        return self.contents(file)[key]

    def read(self, name: str, part: Slice | None = None) -> torch.Tensor:
        """The tensor, or only a part of it, in memory of its own, and finite."""
        tensor = self._read(name, part)
        if tensor.dtype in FLOAT_TYPES.values():  # the callers refuse the other types by name
            check_finite(tensor, self.describe(name), "These weights are broken: use another copy or checkpoint.")
        return tensor

    def describe(self, name: str) -> str:
        return f"{name} in {self.files.describe(self.places[name].file)}"

    def _read(self, name: str, part: Slice | None) -> torch.Tensor:
        """No file stays mapped: mapped pages would count as resident."""
        file, key = self.places[name]
        path = self.files.path(file)
        self.stored(name)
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
    # A model without a head, such as LlamaModel, saves its names without the prefix.
    prefix = "" if any(key.startswith("model.") for key in holders) else "model."
    for key, file in holders.items():
        if not key.endswith(ROTARY_BUFFER):
            weights.places[key if key == HEAD else prefix + key] = TensorLocation(file, key)
    return weights


def read_index(files: ModelFiles, index: str) -> dict[str, str]:
    holders = files.json(index).get("weight_map")
    if not isinstance(holders, dict) or not all(isinstance(file, str) for file in holders.values()):
        raise UserError(f"{files.describe(index)} has no weight_map of names to files. Fetch or copy it again.")
    if files.fully_listed and (missing := sorted(set(holders.values()) - files.names)):
        raise UserError(f"{files.where} lacks {some_of(missing)}, which {index} lists. Fetch or copy the whole model.")
    return holders
