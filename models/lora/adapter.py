"""A LoRA adapter: which parameters it has, under peft's names, and where their values come from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipetune.general_util.config.schema import Lora
from pipetune.general_util.errors import UserError
from pipetune.general_util.text import some_of
from pipetune.models.arch.init import generator_for
from pipetune.models.arch.param_names import EMBEDDING, HEAD, Shape
from pipetune.models.io.weights import Weights

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    dropout: float
    targets: frozenset[str]  # linear modules of blocks, by their paths
    full: frozenset[str]  # parameters of the base that train as a whole
    rank_stabilised: bool = False
    stored: Weights | None = None

    @classmethod
    def of(cls, settings: Lora, shapes: Mapping[str, Shape], tied: bool) -> "Adapter":
        """A new adapter. `shapes` has all of the base's parameters."""
        owners = {name: name.rpartition(".")[0] for name in shapes}
        full = set()
        for wanted in settings.train_modules:
            # A tied head is the embedding.
            matches = {name for name in shapes if f".{wanted}." in f".{owners[name]}."}
            full |= _found(
                "train_modules", wanted, matches | {EMBEDDING} if tied and wanted == "lm_head" else matches, owners
            )
        linears = {
            name: owner for name, owner in owners.items() if len(shapes[name]) == 2 and name not in (EMBEDDING, HEAD)
        }
        targets = set(linears) if settings.targets == "all" else set()
        for wanted in [] if settings.targets == "all" else settings.targets:
            if wanted in ("embed_tokens", "lm_head"):
                raise UserError(f"lora.targets takes the blocks' linear layers. Put {wanted} in lora.train_modules.")
            targets |= _found(
                "targets", wanted, {name for name in linears if f".{linears[name]}".endswith(f".{wanted}")}, linears
            )
        if not targets - full:
            raise UserError("lora.train_modules covers all of lora.targets, so no adapter is left. Set lora.rank=0.")
        alpha = settings.alpha or 2 * settings.rank
        return cls(
            settings.rank,
            alpha,
            settings.dropout or 0.0,
            frozenset(owners[name] for name in targets - full),
            frozenset(full),
        )

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rank_stabilised else self.rank)

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of all parameters that train."""
        return self.full.union(target + end for target in self.targets for end in (DOWN, UP))

    def shapes(self, base: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shapes of the parameters that train in a layer, given that layer's `base` parameters."""
        shapes = {}
        for name, shape in base.items():
            if name in self.full:
                shapes[name] = shape
            elif (module := name.removesuffix(".weight")) in self.targets:
                shapes |= {module + DOWN: (self.rank, shape[1]), module + UP: (shape[0], self.rank)}
        return shapes

    def draw(self, name: str, shape: Shape, seed: int) -> Tensor:
        """A parameter as peft initialises it."""
        if name.endswith(UP):
            return torch.zeros(shape, device="cpu")
        bound = shape[1] ** -0.5
        return torch.empty(shape, device="cpu").uniform_(-bound, bound, generator=generator_for(name, seed))

    def describe(self) -> dict[str, Any]:
        """The settings that decide its parameters and results, as JSON values."""
        described = {"rank": self.rank, "scale": self.scale, "targets": short_names(self.targets)}
        digest = hashlib.sha256(" ".join(sorted(self.names)).encode()).hexdigest()[:12]
        return described | {
            "train_modules": short_names({name.rpartition(".")[0] for name in self.full}),
            "names": digest,
        }


def short_names(modules: frozenset[str] | set[str]) -> list[str]:
    return sorted({module.rpartition(".")[2] for module in modules})


def _found(key: str, wanted: str, matches: set[str], owners: Mapping[str, str]) -> set[str]:
    if not matches:
        known = some_of(short_names(set(owners.values())), 20)
        raise UserError(f"lora.{key} names {wanted!r}, which the model does not have. It has {known}.")
    return matches
