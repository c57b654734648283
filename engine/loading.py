"""This rank's layers as a stage, with their weights and no optimiser."""

import torch
from torch import Tensor, nn

from ..checkpoint.locate import VerifiedFiles
from ..general_util.config import Config
from ..general_util.console import Console
from ..general_util.distributed import World
from ..general_util.hooks import load_hook
from ..general_util.seeding import seed_generators
from ..models.adapter_files import base_record
from ..models.families import final_cap
from ..models.loss import HeadLoss
from ..models.preference import PreferenceLoss
from ..models.source import ModelSource
from ..models.specs import ModelLayers
from .connections import connect_links
from .layout import Layout
from .model_identity import weight_checksums
from .precision import choose_arithmetic
from .stage import FoldedStage, Stage


def build_stage(config: Config, layers: ModelLayers, layout: Layout, world: World) -> Stage:
    """Collective. Reads this rank's weights."""
    connect_links(layout.grid, world)
    if config.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    cap, token_loss = final_cap(layers.model_config), config.pp_loss_fn and load_hook("pp_loss_fn", config.pp_loss_fn)
    loss = PreferenceLoss(config.dpo.beta, cap) if config.objective == "dpo" else HeadLoss(token_loss or None, cap)
    if layout.grid.folded:
        stage: Stage = FoldedStage(layers, layout, loss, layout.grid.rows_per_micro_batch * config.max_seq_length)
    else:
        stage = Stage(layers, layout, loss)
    for layer in (layer for piece in stage.pieces() for layer in piece):
        layers.fuse(layer)
    stage.register_forward_hook(lambda *_: world.progress())
    return stage


def load_stage(
    config: Config,
    source: ModelSource,
    layout: Layout,
    world: World,
    as_a_start: bool = False,
    console: Console | None = None,
) -> tuple[Stage, dict[str, nn.Parameter]]:
    """Collective. The stage is for scoring or answering, and its parameters come under their HF names.

    `as_a_start` gives the model that a run would start from, with all that get_layers does to its weights. `console`
    is told the device and the kernels.
    """
    if (record := base_record(source.adapter)) is not None:
        weight_checksums(source, layout, world, by_layer="layers" in record)  # it refuses another base
    arithmetic = choose_arithmetic(config.model_copy(update={"zero_stage": "auto"}), source, world, replicas=1)
    if console:
        console.say(arithmetic.describe_inference())
    seed_generators(config.seed)

    def read(name: str) -> Tensor:
        with world.patient():
            return source.read_as(name, arithmetic.dtype)

    layers = ModelLayers(source, config, arithmetic.kernel, world.device, read, elementwise=arithmetic.elementwise)
    stage = build_stage(config, layers, layout, world)
    stage.eval().requires_grad_(False)
    is_trained = isinstance(source.files, VerifiedFiles) and source.files.manifest.kind != "shards"
    adapted = source.adapter.names if source.adapter and source.adapter.stored else frozenset()
    for name, parameter in layers.parameters.items() if config.get_layers and not as_a_start else ():
        if name in adapted or (is_trained and not source.adapter):  # trained weights have the hook's changes already
            parameter.copy_(read(name))
    return stage, layers.parameters
