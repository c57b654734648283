"""Finding out whether a user's hook has changed what a layer computes, beyond its parameters' values and freezing."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig


class Snapshot:
    """Of every module in a layer: its class, attributes, children, parameters and hooks, each by identity."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._parts = layer, _parts(layer)

    def matches(self, layer: nn.Module) -> bool:
        if layer is not self._layer or len(parts := _parts(layer)) != len(self._parts):
            return False
        return all(now is before for now, before in zip(parts, self._parts, strict=True))


def _parts(layer: nn.Module) -> list[Any]:
    parts: list[Any] = []
    for module in layer.modules():
        parts.append(type(module))
        for name, value in vars(module).items():
            if name != "training":  # Our block reads that as it runs.
                parts.append(value)
            table = vars(value) if isinstance(value, PreTrainedConfig) else value
            parts += table.values() if isinstance(table, dict) else ()
    return parts
