"""`pipetune check`: a short job, started as training is, that tries out the hosts. check_rank.py is what it runs."""

import shutil
import sys
import tempfile
from pathlib import Path

from pipetune.general_util.config.loading import config_from
from pipetune.general_util.config.schema import Config
from pipetune.launch.supervisor.attempt import LaunchOptions
from pipetune.launch.supervisor.job import launch

STALL_SECONDS = 300
KEPT_KEYS = (
    *("device", "attention", "compile", "liger", "activation_checkpointing", "precision", "deterministic"),
    *("num_stages", "schedule", "span_hosts", "zero_stage", "offload_optimizer", "ds_cfg", "aws_output_bucket"),
)
"""How a run computes and where it uploads. Its model, data and folder are not touched."""


def check(config: Config, options: LaunchOptions) -> int:
    folder = Path(tempfile.mkdtemp(prefix="pipetune-check-"))
    kept = {key: getattr(config, key) for key in KEPT_KEYS}
    stall_seconds = min(config.stall_seconds or STALL_SECONDS, STALL_SECONDS)
    status = 0
    try:
        trial = config_from(**kept, output_dir=folder, stall_seconds=stall_seconds)
        status = launch(trial, options, "pipetune.commands.check.worker")
    finally:
        if status == 0:
            shutil.rmtree(folder, ignore_errors=True)
    if status:
        print(f"The ranks' logs are in {folder / 'logs'} on each host.", file=sys.stderr)
    return status
