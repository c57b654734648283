"""Running a stage in the middle of training, so that the training goes on as if that had not happened."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pipetune.general_util.seeding import generator_states, restore_generators


@contextmanager
def eval_mode(stage: nn.Module, device: torch.device) -> Iterator[None]:
    """A user's layer or loss may draw random numbers, or keep a part of itself out of training mode."""
    modes = {module: module.training for module in stage.modules()}
    states = generator_states(device)
    stage.eval()
    try:
        # Compiling for these shapes would cost more than it saves, and add to the code that training picks from.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        restore_generators(states, device)
