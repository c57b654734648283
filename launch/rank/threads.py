"""A rank's share of its host's cores, which an offloaded optimiser and a run on the CPU compute with."""

import os
from pathlib import Path

import psutil
import torch

VARIABLE = "OMP_NUM_THREADS"
TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"


def share_cores(ranks: int) -> None:
    """Gives this process one of `ranks` equal parts, unless the user has set OMP_NUM_THREADS."""
    if VARIABLE not in os.environ or _set_by_torchrun():
        torch.set_num_threads(max(1, _usable_cores() // ranks))


def _set_by_torchrun() -> bool:
    """torchrun sets the variable to 1 where the user has not. The environment that it was started with tells which."""
    if os.environ[VARIABLE] != "1" or TORCHRUN_VARIABLE not in os.environ:
        return False
    try:
        for parent in psutil.Process().parents():  # a wrapper script may stand between
            if TORCHRUN_VARIABLE not in (environment := parent.environ()):
                return VARIABLE not in environment
    except psutil.Error:  # another user's process, so the value stands
        pass
    return False


def _usable_cores() -> int:
    """Physical cores. A container may see all of the host's, and be allowed the time of a few."""
    allowed = len(os.sched_getaffinity(0))
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return cores
    return min(cores, -(-quota // period))
