"""Seeding Python's, NumPy's and torch's random generators, and saving and restoring their states as tensors."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

PYTHON_STATE_VERSION = 3  # the first item of `random.getstate()`


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic cuBLAS matmuls need it
    torch.use_deterministic_algorithms(True)


def seed_generators(*numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, torch.Tensor]:
    _, python_words, python_gaussian = random.getstate()
    numpy_state: Any = np.random.get_state()
    _, numpy_words, numpy_place, has_gaussian, numpy_gaussian = numpy_state
    states = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor(python_words),
        "python.gaussian": torch.tensor([] if python_gaussian is None else [python_gaussian], dtype=torch.float64),
        "numpy": torch.tensor([*numpy_words.tolist(), numpy_place]),
        "numpy.gaussian": torch.tensor([numpy_gaussian] if has_gaussian else [], dtype=torch.float64),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states


def restore_generators(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["torch"].clone())
    python_gaussian = next(iter(states["python.gaussian"].tolist()), None)
    random.setstate((PYTHON_STATE_VERSION, tuple(states["python"].tolist()), python_gaussian))
    *words, place = states["numpy"].tolist()
    gaussian = states["numpy.gaussian"].tolist()
    np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), place, len(gaussian), sum(gaussian)))
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"].clone(), device)


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's CPU generators for the block, so that a hook samples alike on all ranks.

    The generators get their earlier states back afterwards.
    """
    number = int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:4], "little")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)  # torch.manual_seed would also reseed dropout on the GPUs
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
