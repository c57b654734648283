"""Traces of chosen steps, by torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import World


@contextmanager
def profiled(config: Config, step: int, world: World, console: Console) -> Iterator[None]:
    """Collective. Traces the block if `profile` names this step."""
    if step not in (config.profile if isinstance(config.profile, list) else [config.profile]):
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
