"""The names of the files and folders in a checkpoint. docs/format.md says what each one holds."""

STATE = "state.json"
REFERENCE = "reference.safetensors"
LATEST = "latest"
"""The file beside the checkpoints in which DeepSpeed names the newest one."""
MASTER = "master"
"""In an optimiser file, the last part of the key of a parameter's fp32 master weights."""


def optimizer_file(layer_file: str) -> str:
    return f"optimizer/{layer_file}"


def random_file(rank: int) -> str:
    return f"random/rank-{rank}.safetensors"
