"""A model across the stages with no optimiser, to score or to answer."""

from ..data.dataset import Summary
from ..general_util.config import Config
from ..general_util.console import Console
from ..general_util.distributed import World
from ..models.source import ModelSource
from .layout import Grid, Layout, plan_grid, plan_layout
from .loading import load_stage
from .stage import Stage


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
