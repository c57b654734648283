"""A model across the stages with no optimiser, to score or to answer."""

from pipetune.data.dataset import Summary
from pipetune.engine.parallel.layout import Grid, Layout, plan_grid, plan_layout
from pipetune.engine.pipeline.build import load_stage
from pipetune.engine.pipeline.stage import Stage
from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import World
from pipetune.models.source import ModelSource


def plan_inference_grid(config: Config, source: ModelSource, world: World) -> Grid:
    """With no backward pass a fold only doubles the messages, so `auto` does without it."""
    if config.schedule == "auto" and config.partition == "auto":
        config = config.model_copy(update={"schedule": "1f1b"})
    return plan_grid(config, source, world.hosts)


def load_for_inference(
    config: Config, source: ModelSource, world: World, data: Summary | None = None, console: Console | None = None
) -> tuple[Stage, Layout]:
    """Collective. The stages are balanced for `data`."""
    layout = plan_layout(config, source, plan_inference_grid(config, source, world), data)
    return load_stage(config, source, layout, world, console=console)[0], layout
