"""This rank's layers as a stage, with their weights and no optimiser."""

import torch
from torch import Tensor, nn

from pipetune.checkpoint.open_model import VerifiedFiles
from pipetune.engine.objectives.preference_loss import PreferenceLoss
from pipetune.engine.parallel.layout import Layout
from pipetune.engine.precision import choose_numerics
from pipetune.engine.resume.model_identity import weight_checksums
from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import World
from pipetune.general_util.hooks import load_hook
from pipetune.general_util.seeding import seed_generators
from pipetune.models.arch.families import final_cap
from pipetune.models.builder import ModelLayers
from pipetune.models.chunked_head import HeadLoss
from pipetune.models.lora.peft_format import base_record
from pipetune.models.source import ModelSource

from .connections import connect_links
from .stage import Stage, VStage


def build_stage(config: Config, layers: ModelLayers, layout: Layout, world: World) -> Stage:
    """Collective. Reads this rank's weights."""
    connect_links(layout.grid, world)
    if config.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    cap, token_loss = final_cap(layers.model_config), config.pp_loss_fn and load_hook("pp_loss_fn", config.pp_loss_fn)
    loss = PreferenceLoss(config.dpo.beta, cap) if config.objective == "dpo" else HeadLoss(token_loss or None, cap)
    if layout.grid.folded:
        stage: Stage = VStage(layers, layout, loss, layout.grid.rows_per_micro_batch * config.max_seq_length)
    else:
        stage = Stage(layers, layout, loss)
    for layer in (layer for piece in stage.pieces() for layer in piece):
        layers.fuse(layer)
    stage.register_forward_hook(lambda *_: world.heartbeat())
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
    arithmetic = choose_numerics(config.model_copy(update={"zero_stage": "auto"}), source, world, replicas=1)
    if console:
        console.say(arithmetic.describe_inference())
    seed_generators(config.seed)

    def read(name: str) -> Tensor:
        with world.no_stall_timeout():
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
