"""What each rank runs for `pipetune check`."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.launch.rank.main import run_rank

if TYPE_CHECKING:
    from pipetune.general_util.distributed import World


def check(config: Config, world: "World", console: Console) -> None:
    """Runs the checks in turn. It raises at the first failure, so the lines before it show what works."""
    # DeepSpeed may be imported only once the rank has its device.
    from .hosts import describe_devices, describe_versions, measure_links, try_s3
    from .parity import compare_training

    folder = Path(config.require("output_dir"))
    with world.interruptible():
        for title, lines in {
            "Versions": lambda: describe_versions(world),
            "Devices": lambda: describe_devices(world),
            "Links": lambda: measure_links(world),
            "S3": lambda: try_s3(config.aws_output_bucket, folder, world),
        }.items():
            console.say(title)
            for line in lines():
                console.say(f"  {line}")
                world.heartbeat()
    console.say("Training")
    for line in compare_training(config, folder, world):
        console.say(f"  {line}")
    world.channel.barrier()
    if world.local_rank == 0:
        shutil.rmtree(folder, ignore_errors=True)  # Hosts may share it.
    console.say("All checks passed.")


if __name__ == "__main__":
    run_rank(check, sys.argv[1:])
