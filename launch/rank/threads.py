"""A rank's share of its host's cores, for an offloaded optimiser or a run on the CPU."""

import os
from pathlib import Path

import psutil
import torch

VARIABLE = "OMP_NUM_THREADS"
TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"


def share_cores(ranks: int) -> None:
    """Sets torch's threads to the host's cores divided by `ranks`, unless the user has set OMP_NUM_THREADS."""
    if VARIABLE not in os.environ or _set_by_torchrun():
        torch.set_num_threads(max(1, _usable_cores() // ranks))


def _set_by_torchrun() -> bool:
    """Whether OMP_NUM_THREADS=1 is torchrun's default and not the user's. torchrun's own environment tells."""
    if os.environ[VARIABLE] != "1" or TORCHRUN_VARIABLE not in os.environ:
        return False
    try:
        for parent in psutil.Process().parents():  # A wrapper script may stand between.
            if TORCHRUN_VARIABLE not in (environment := parent.environ()):
                return VARIABLE not in environment
    except psutil.Error:  # It is another user's process, so the value stands.
        pass
    return False


def _usable_cores() -> int:
    """The physical cores that this process may use. A container may see all, and get the time of a few."""
    allowed = len(os.sched_getaffinity(0))
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # There is no such file, or it says "max".
        return cores
    return min(cores, -(-quota // period))
