"""Traces of chosen steps, by torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import World
from pipetune.general_util.errors import UserError


def check_profiled_steps(config: Config, total_steps: int) -> None:
    if (last := max(_profiled_steps(config), default=0)) > total_steps:
        raise UserError(f"profile names step {last}, but the run ends at step {total_steps}. Name an earlier one.")


def _profiled_steps(config: Config) -> list[int]:
    return [config.profile] if isinstance(config.profile, int) else config.profile or []


@contextmanager
def profiled(config: Config, step: int, world: World, console: Console) -> Iterator[None]:
    """Collective. Traces the block if `profile` names this step."""
    if step not in _profiled_steps(config):
        yield
        return
    activities = (
        [ProfilerActivity.CPU, ProfilerActivity.CUDA] if world.device.type == "cuda" else [ProfilerActivity.CPU]
    )
    with profile(activities=activities, record_shapes=True) as trace:
        world.channel.barrier()  # starting takes a while, which would look like waiting for a stage
        yield
    folder = Path(config.require("output_dir")).expanduser() / "profile"
    try:
        with world.no_stall_timeout():
            folder.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(folder / f"step-{step}-rank-{world.rank}.json.gz"))
    except (OSError, RuntimeError) as error:  # a trace is not worth a run
        console.alert(f"The trace of step {step} on rank {world.rank} cannot be written to {folder}: {error}")
    else:
        console.say(f"Each rank's trace of step {step} is in {folder} on its host")
