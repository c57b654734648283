"""Everything about a run that can be settled, and checked, before a weight is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ..checkpoint.archive import Archive, Saved
from ..general_util.config import Config
from ..general_util.distributed import World
from ..general_util.errors import UserError
from ..models.footprint import Footprint
from ..models.naming import EMBEDDING, HEAD
from ..models.source import ModelSource
from .checkpoint_methods import random_file
from .ds_config import build_ds_config
from .evaluation import Evaluation
from .feed import Feed
from .fitting import choose_grid, fit
from .forecast import Forecast, Forecaster
from .identity import describe_data, describe_model
from .layout import Layout, plan_grid
from .machine import GIB, machine_of
from .optimizer import RateSchedule
from .precision import Arithmetic, choose_arithmetic
from .reference import REFERENCE
from .resuming import check_inputs_stay, continued_state, overshoot_warning
from .run_state import Batch, RunState
from .settings_record import describe_changes, record_settings, saved_settings
from .stage_state import layers_to_read, optimizer_file
from .stored import StoredFolder
from .workload import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    layout: Layout
    arithmetic: Arithmetic
    rates: RateSchedule
    ds_config: dict[str, Any]
    training: Feed
    evaluation: Feed | None  # the first of the evaluator's sets
    state: RunState
    saved: Saved | None = None  # the checkpoint to resume from
    stored: StoredFolder | None = None  # and this rank's files of it, unless there is nothing left to do
    evaluator: Evaluation | None = None
    forecast: Forecast | None = None
    what_trains: str = ""
    resume_notes: tuple[str, ...] = ()

    def describe(self) -> str:
        data = self.training.summary
        lines = [
            f"{data.examples:,} examples, {data.tokens:,} tokens ({data.supervised_tokens:,} trained on), "
            f"{data.rows:,} rows; {self.rates.total_steps:,} step(s) in all",
            f"train_file: read as {data.shapes}",
            *data.notes,
            *(self.evaluator.notes if self.evaluator else ()),
            *filter(None, [self.what_trains]),
            self.layout.describe(),
            self.arithmetic.describe(),
        ]
        if self.forecast:
            lines.append(_about_memory(self.forecast))
        if self.saved:
            lines.append(f"Resuming from {self.saved.where}")
        return "\n".join([*lines, *self.resume_notes])


def _about_memory(forecast: Forecast) -> str:
    if forecast.fits:
        most, size = max(forecast.device_bytes) / GIB, forecast.machine.device_bytes / GIB
        return f"The fullest rank will need about {most:,.1f} of its {size:,.1f} GiB"
    remedy = (
        "Use more stages, activation_checkpointing=auto, offload_optimizer=true or a lower max_seq_length"
        if forecast.excess
        else "save_blocking=true spares the copy that a save makes"
    )
    return f"warning: this run will probably not fit: {forecast.shortage()}. {remedy}; `pipetune plan` shows what fits."


def _about_adapter(source: ModelSource) -> str:
    if not source.adapter:
        return ""
    described, model = source.adapter.describe(), Footprint.of(source)
    in_full = f", and {', '.join(described['train_modules'])} in full" if described["train_modules"] else ""
    return (
        f"LoRA of rank {described['rank']} on {', '.join(described['targets'])}{in_full}: "
        f"{sum(model.trained):,} of {sum(model.parameters):,} parameters train"
    )


def _check_lora(config: Config, source: ModelSource) -> None:
    lora = config.lora
    if not source.adapter and (lora.alpha or lora.dropout or lora.train_modules or lora.targets != "all"):
        raise UserError("There are lora settings, but with lora.rank=0 all parameters would train. Set lora.rank.")
    tables = {EMBEDDING, HEAD} & source.all_shapes().keys()
    if source.adapter and config.extended_vocab and not tables <= source.adapter.full:
        raise UserError(
            "LoRA would leave extended_vocab's tokens untrained. Add lora.train_modules=[embed_tokens,lm_head]."
        )


def plan_run(config: Config, ds_cfg: dict[str, Any], source: ModelSource, archive: Archive, world: World) -> Plan:
    """Collective. Starts from the newest checkpoint that is whole, if there is one."""
    _check_lora(config, source)
    for saved in archive.candidates():
        plan = _plan_from(saved, config, ds_cfg, source, world)
        if plan.state.step >= plan.rates.total_steps and archive.has_final(saved):
            return plan
        names = _needed_files(saved, source, plan, world)
        if folder := archive.fetch(saved, names):
            return replace(plan, stored=StoredFolder(folder, set(names)))
    return _plan_from(None, config, ds_cfg, source, world)


def _plan_from(saved: Saved | None, config: Config, ds_cfg: dict[str, Any], source: ModelSource, world: World) -> Plan:
    warnings = check_inputs_stay(config, source, is_under_way=saved is not None and saved.own)
    before = RunState.from_json(saved.state) if saved else None
    kept_batch = before.batch.global_batch_size if before and before.batch.was_set_as_in(config) else None
    arithmetic = choose_arithmetic(config, source, world, plan_grid(config, source, world.hosts).replicas)
    # The schedule decides which ranks read the data, so it is chosen without it.
    forecaster = Forecaster(config, source, arithmetic, machine_of(world).within(config), Workload.heaviest(config))
    grid = _decided_once(world, lambda: choose_grid(forecaster, kept_batch))
    training = Feed("train_file", config, source, grid, world)
    source.add_stop_tokens(training.summary.end_token_ids)
    evaluator = Evaluation(config, source, grid, world) if config.eval_sets else None
    forecast = _decided_once(world, lambda: fit(replace(forecaster, workload=training.workload), grid))
    layout = forecast.layout

    state = RunState(
        model=describe_model(source, layout, world, before.model if before else None),
        data=describe_data(config, training.summary),
        batch=Batch(grid.global_batch_size, config.gradient_accumulation_steps, config.per_gpu_train_batch_size),
        settings=record_settings(config),
        end_tokens=list(training.summary.end_token_ids),
    )
    state.run_id = world.channel.gather(state.run_id)[0]
    notes: list[str] = []
    if saved:
        state, notes = continued_state(saved, state, config)
        source.add_stop_tokens(state.end_tokens)
        own_folder = Path(config.require("output_dir")).expanduser() if saved.own else None
        changes = describe_changes(saved_settings(saved.state, own_folder), config)
        notes = [*changes, *notes, *warnings, *overshoot_warning(state, config, training.summary.rows)]

    rates = RateSchedule.of(config, state.total_steps(config, training.summary.rows))
    ds_config = build_ds_config(config, ds_cfg, grid, arithmetic, rates, source.config.hidden_size)
    first_set = next(iter(evaluator.feeds.values())) if evaluator else None
    return Plan(
        layout,
        arithmetic,
        rates,
        ds_config,
        training,
        first_set,
        state,
        saved,
        evaluator=evaluator,
        forecast=forecast,
        what_trains=_about_adapter(source),
        resume_notes=tuple(notes),
    )


def _decided_once(world: World, decide: Callable[[], T]) -> T:
    decision = world.channel.gather(decide() if world.rank == 0 else None)[0]
    assert decision is not None
    return decision


def _needed_files(saved: Saved, source: ModelSource, plan: Plan, world: World) -> list[str]:
    layers = [layer for layer in layers_to_read(source, plan.layout, world.rank) if source.trained_shapes(layer)]
    weights = [source.checkpoint_file(layer) for layer in layers]
    states = [name for name in map(optimizer_file, weights) if name in saved.manifest.files]
    same_reference = saved.state["data"].get("dpo.reference") == plan.state.data.get("dpo.reference")
    reference = [REFERENCE] if world.rank == 0 and same_reference and REFERENCE in saved.manifest.files else []
    return weights + states + reference + [random_file(world.rank)] * (saved.state["ranks"] == world.size)
