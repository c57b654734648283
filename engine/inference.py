"""A model across the stages with no optimiser, to score or to answer."""

from torch import Tensor

from ..checkpoint.locate import VerifiedFiles
from ..data.dataset import Summary
from ..general_util.config import Config
from ..general_util.distributed import World
from ..general_util.seeding import make_deterministic, seed_generators
from ..models.source import ModelSource
from ..models.specs import ModelLayers
from .builder import build_stage
from .layout import Grid, Layout, plan_grid, plan_layout
from .precision import choose_arithmetic
from .stage import Stage


def plan_inference_grid(config: Config, source: ModelSource, world: World) -> Grid:
    """With no backward pass a fold only doubles the messages, so `auto` does without it."""
    if config.schedule == "auto" and config.partition == "auto":
        config = config.model_copy(update={"schedule": "1f1b"})
    return plan_grid(config, source, world.hosts)


def load_for_inference(
    config: Config, source: ModelSource, world: World, data: Summary | None = None
) -> tuple[Stage, Layout]:
    """Collective. The stages are balanced for `data`."""
    layout = plan_layout(config, source, plan_inference_grid(config, source, world), data)
    arithmetic = choose_arithmetic(config.model_copy(update={"zero_stage": "auto"}), source, world, replicas=1)
    if config.deterministic:
        make_deterministic()
    seed_generators(config.seed)

    def read(name: str) -> Tensor:
        with world.patient():
            return source.read(name).to(arithmetic.dtype)

    layers = ModelLayers(source, config, arithmetic.kernel, world.device, read)
    stage = build_stage(config, layers, layout, world)
    stage.eval().requires_grad_(False)
    if config.get_layers and isinstance(source.files, VerifiedFiles) and source.files.manifest.kind != "shards":
        for name, parameter in layers.parameters.items():  # trained weights have the hook's changes already
            parameter.copy_(read(name))
    return stage, layout
