"""From a run's setup to this rank's engine, with its weights in place."""

import torch
from torch import Tensor, nn

from pipetune.data.dataset import PackedDataset
from pipetune.engine import ds_internals
from pipetune.engine.backend.engine import Engine, TiedWeight, VEngine
from pipetune.engine.backend.stage_state import StageState
from pipetune.engine.evaluation.answer_metrics import spread
from pipetune.engine.objectives.base import Preparation
from pipetune.engine.objectives.registry import objective_of
from pipetune.engine.optimizer import OPTIMIZERS, group_parameters
from pipetune.engine.parallel.layout import Grid
from pipetune.engine.pipeline.build import build_stage
from pipetune.engine.pipeline.connections import connect_groups
from pipetune.engine.pipeline.stage import Stage
from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import COLLECTIVE_TIMEOUT, World
from pipetune.general_util.errors import UserError
from pipetune.general_util.hardware.allocator import keep_freed_memory
from pipetune.general_util.seeding import make_deterministic, seed_generators
from pipetune.general_util.text import some_of
from pipetune.models.arch.param_names import EMBEDDING
from pipetune.models.builder import ModelLayers
from pipetune.models.io.finite import WIDER_PRECISION, checked_cast
from pipetune.models.lora.linear import unlearned_tokens
from pipetune.models.source import ModelSource

from .setup import RunSetup

EXAMPLES_SEARCHED = 200  # for the tokens that the template adds


def build_engine(config: Config, source: ModelSource, setup: RunSetup, world: World, console: Console) -> Engine:
    """Collective. Loads the weights, from the checkpoint if the run resumes, and wraps the stage in DeepSpeed."""
    grid, dtype = setup.layout.grid, setup.numerics.dtype
    objective, feeds = (
        objective_of(config),
        [setup.training, *(setup.evaluator.feeds.values() if setup.evaluator else ())],
    )
    preparation = Preparation(source, feeds, world, console)
    objective_files = objective.prepare_training(preparation, setup.state.model, setup.stored)
    if config.deterministic:
        make_deterministic()
    seed_generators(config.seed)  # the same on every rank, so that a hook does the same to each replica
    files = source.checkpoint_places()
    rounded: list[str] = []

    def read(name: str) -> Tensor:
        if setup.stored and name in files:
            what = f"{name} in {setup.stored.folder / files[name]}"
            return checked_cast(setup.stored.tensor(files[name], name), dtype, what, WIDER_PRECISION).clone()
        with world.no_stall_timeout():
            tensor = source.read(name)
        if name in files and dtype not in (torch.float32, tensor.dtype):
            rounded.append(name)
        return checked_cast(tensor, dtype, source.describe(name), WIDER_PRECISION)

    kernel, elementwise = setup.numerics.kernel, setup.numerics.elementwise
    layers = ModelLayers(
        source, config, kernel, world.device, read, setup.layout.recomputed, grid.defers_wgrad, elementwise
    )
    stage = build_stage(config, layers, setup.layout, world, objective.head_loss(source.config))
    _check_parameters(stage, layers.parameters, world)
    if unsaved := [
        name for name, parameter in layers.parameters.items() if parameter.requires_grad and name not in files
    ]:
        raise UserError(
            f"get_layers unfroze {some_of(unsaved)}, which an adapter does not hold. Use lora.train_modules."
        )
    if source.adapter and EMBEDDING not in files and world.rank == 0 and setup.training.dataset:
        _warn_of_unlearned_tokens(source, layers.parameters[EMBEDDING], setup.training.dataset, console)
    tie = _tie(layers.parameters, grid, world) if source.tied and grid.head_stage else None
    connect_groups([*stage.process_groups(), *([tie.group] if tie else [])], world)

    groups = group_parameters(list(layers.parameters.values()), config.weight_decay)
    for group in groups:
        group["params"] = group["params"] or [stage.add_stand_in(dtype, world.device)]
    checksums = setup.state.model["checksum"], setup.state.model.get("layers", ())
    stage_state = StageState(source, setup.layout, world.rank, layers.parameters, dtype, world.channel, *checksums)
    engine = (VEngine if grid.v_shaped else Engine)(
        stage,
        OPTIMIZERS[config.optimizer].build(config, groups),
        setup.ds_config,
        setup.lr_schedule,
        tie,
        stage_state,
        setup.state,
        world,
        console,
    )
    engine.objective_files = objective_files

    seed_generators(config.seed, world.rank, 0)
    if setup.saved and setup.stored:
        engine.load_tensors(setup.stored, files, setup.saved.state)
        engine.load_progress(setup.stored, setup.saved.state)
    for name in rounded:  # DeepSpeed made the masters from the 16-bit weights
        exact, live = source.read(name), layers.parameters[name]
        if torch.equal(exact.to(live), live):  # unless a hook has changed it
            stage_state.set_weight(name, exact)
        world.heartbeat()
    if world.device.type == "cpu":
        keep_freed_memory()
    return engine


def _warn_of_unlearned_tokens(
    source: ModelSource, embedding: nn.Parameter, data: PackedDataset, console: Console
) -> None:
    added = source.tokenizer.added_tokens_decoder if source.tokenizer is not None else {}
    sample = spread(range(data.summary.examples), EXAMPLES_SEARCHED)
    used = {token for index in sample for token in data.example(index)["input_ids"]}
    if tokens := unlearned_tokens(embedding, used, added):
        console.say(
            f"warning: the data uses {some_of(repr(added[token].content) for token in tokens)}, which the base model "
            "seems never to have learned, and which LoRA leaves frozen. It may not learn to end its replies. Start "
            "from an instruction-tuned model, or add lora.train_modules=[embed_tokens,lm_head]."
        )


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


def _tie(parameters: dict[str, nn.Parameter], grid: Grid, world: World) -> TiedWeight | None:
    """Collective. As when one rank holds both, freezing either copy freezes the weight."""
    own = parameters.get(EMBEDDING)
    trained = all(world.channel.gather(own is None or own.requires_grad))
    groups = {ends: torch.distributed.new_group(ends, timeout=COLLECTIVE_TIMEOUT) for ends in grid.end_links()}
    if own is None:
        return None
    own.requires_grad_(trained)
    if grid.stage_of(world.rank) == grid.head_stage:
        ds_internals.exclude_from_norm(own)
    return TiedWeight(own, next(groups[ends] for ends in groups if world.rank in ends)) if trained else None
