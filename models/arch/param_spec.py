"""What is known of a parameter before it is read. Loading, costs, memory and checkpoints all go by this."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .param_names import Shape


@dataclass(frozen=True)
class ParamSpec:
    name: str  # as transformers or peft has it, which is also its key in a checkpoint
    shape: Shape  # of the whole tensor, as it is stored
    trains: bool  # unless `get_layers` freezes it; a checkpoint holds exactly these

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    def to_parameter(self, stored: Tensor, device: torch.device) -> nn.Parameter:
        """What a rank holds of the stored tensor: all of it, unquantised."""
        return nn.Parameter(stored.to(device), self.trains)
