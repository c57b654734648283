"""From a plan to this rank's engine, with its weights in place."""

import torch
from torch import Tensor, nn

from ..general_util.allocator import keep_freed_memory
from ..general_util.config import Config
from ..general_util.console import Console
from ..general_util.distributed import COLLECTIVE_TIMEOUT, World
from ..general_util.errors import UserError
from ..general_util.hooks import load_hook
from ..general_util.seeding import make_deterministic, seed_generators
from ..models.families import final_cap
from ..models.files import some_of
from ..models.loss import HeadLoss
from ..models.naming import EMBEDDING
from ..models.source import ModelSource
from ..models.specs import ModelLayers
from . import internals
from .layout import Grid, Layout
from .optimizer import build_optimizer, group_parameters
from .pipeline import Engine, FoldedEngine, Tie
from .planning import Plan
from .stage import FoldedStage, Stage
from .stage_state import StageState


def build_engine(config: Config, source: ModelSource, plan: Plan, world: World, console: Console) -> Engine:
    """Collective."""
    grid, dtype = plan.layout.grid, plan.arithmetic.dtype
    if config.deterministic:
        make_deterministic()
    seed_generators(config.seed)  # the same on every rank, so that a hook does the same to each replica
    files = {name: source.layer_file(layer) for layer in range(source.layer_count) for name in source.shapes(layer)}
    rounded: list[str] = []

    def read(name: str) -> Tensor:
        if plan.stored:
            return plan.stored.tensor(files[name], name).to(dtype, copy=True)
        with world.patient():
            tensor = source.read(name)
        if dtype not in (torch.float32, tensor.dtype):
            rounded.append(name)
        return tensor.to(dtype)

    layers = ModelLayers(source, config, plan.arithmetic.kernel, world.device, read, plan.layout.recomputed, grid.split)
    stage = build_stage(config, layers, plan.layout, world)
    _check_parameters(stage, layers.parameters, world)
    tie = _tie(layers.parameters, grid, world) if source.tied and grid.head_stage else None

    groups = group_parameters(list(layers.parameters.values()), config.weight_decay)
    for group in groups:
        group["params"] = group["params"] or [stage.add_stand_in(dtype, world.device)]
    stage_state = StageState(source, plan.layout, world.rank, layers.parameters, dtype)
    engine = (FoldedEngine if grid.folded else Engine)(
        stage, build_optimizer(config, groups), plan.ds_config, plan.rates, tie, stage_state, plan.state, world, console
    )

    seed_generators(config.seed, world.rank, 0)
    if plan.saved and plan.stored:
        engine.load_tensors(plan.stored, files, plan.saved.state)
        engine.load_progress(plan.stored, plan.saved.state)
    for name in rounded:  # DeepSpeed made the masters from the 16-bit weights
        exact, live = source.read(name), layers.parameters[name]
        if torch.equal(exact.to(live), live):  # unless a hook has changed it
            stage_state.set_weight(name, exact)
        world.progress()
    if world.device.type == "cpu":
        keep_freed_memory()
    return engine


def build_stage(config: Config, layers: ModelLayers, layout: Layout, world: World) -> Stage:
    """Collective. Reads this rank's weights."""
    # NCCL connects a group at its first use, which needs every rank. A message between stages has only two.
    torch.distributed.all_reduce(torch.zeros(1, device=world.device))
    if config.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    loss = HeadLoss(
        load_hook("pp_loss_fn", config.pp_loss_fn) if config.pp_loss_fn else None, final_cap(layers.model_config)
    )
    if layout.grid.folded:
        stage: Stage = FoldedStage(layers, layout, loss, layout.grid.rows_per_micro_batch * config.max_seq_length)
    else:
        stage = Stage(layers, layout, loss)
    for layer in (layer for piece in stage.pieces() for layer in piece):
        layers.fuse(layer)
    stage.register_forward_hook(lambda *_: world.progress())
    return stage


def _check_parameters(stage: Stage, parameters: dict[str, nn.Parameter], world: World) -> None:
    known = set(parameters.values())
    strangers = [name for name, parameter in stage.named_parameters() if parameter not in known]
    present = set(stage.parameters())
    if changed := strangers + [name for name, parameter in parameters.items() if parameter not in present]:
        raise UserError(
            f"get_layers added, replaced or removed parameters ({some_of(changed)}), for which checkpoints and the "
            "final model have no place. Change parameters in place."
        )
    if not any(world.channel.gather(any(parameter.requires_grad for parameter in known))):
        raise UserError("get_layers froze every parameter, so there is nothing to train.")


def _tie(parameters: dict[str, nn.Parameter], grid: Grid, world: World) -> Tie | None:
    """Collective. As when one rank holds both, freezing either copy freezes the weight."""
    own = parameters.get(EMBEDDING)
    trained = all(world.channel.gather(own is None or own.requires_grad))
    groups = [
        torch.distributed.new_group(
            [grid.rank_of(0, replica), grid.rank_of(grid.head_stage, replica)], timeout=COLLECTIVE_TIMEOUT
        )
        for replica in range(grid.replicas)
    ]
    if own is None:
        return None
    own.requires_grad_(trained)
    if grid.stage_of(world.rank) == grid.head_stage:
        internals.count_elsewhere(own)
    return Tie(own, groups[grid.replica_of(world.rank)]) if trained else None
