"""The state that a run goes on with, from a checkpoint's, and what the user should know about that."""

import os
from dataclasses import replace
from pathlib import Path

from pipetune.checkpoint.format.file_names import FINAL, is_run_folder
from pipetune.checkpoint.load.resume import ResumePoint
from pipetune.data.batches.loader import Position
from pipetune.engine.objectives.registry import objective_of
from pipetune.engine.run_state import RunState
from pipetune.general_util.config.schema import Config
from pipetune.general_util.errors import UserError
from pipetune.models.source import ModelSource

from .compatibility import check_data, check_optimizer, data_change
from .model_identity import check_model


def continued_state(saved: ResumePoint, fresh: RunState, config: Config) -> tuple[RunState, list[str]]:
    """`fresh` describes this job's model, data and batch. Refuses a checkpoint of another run."""
    before, notes = RunState.from_json(saved.state), []
    check_model(before.model, fresh.model, saved.where)
    if config.on_data_change == "error":
        check_data(before.data, fresh.data, saved.where)
    check_optimizer(saved.state["optimizer"]["name"], config.optimizer, saved.where)
    state = replace(before, model=fresh.model, batch=fresh.batch, settings=fresh.settings)
    state.end_tokens = list(dict.fromkeys([*before.end_tokens, *fresh.end_tokens]))
    if any(
        before.settings.get(key) != fresh.settings[key] for key in ("get_layers", *objective_of(config).loss_settings)
    ):
        state.first_loss = None
    if change := data_change(before.data, fresh.data):
        state = replace(state, data=fresh.data, position=Position(), first_loss=None, plateau=None)
        notes.append(
            f"The data differs ({change}). With on_data_change=continue, the weights, the optimiser and step "
            f"{state.step} are kept, and the run starts at the new data's first epoch."
        )
    return state if saved.own else replace(state, run_id=fresh.run_id, best=None, plateau=None), notes


def overshoot_warning(state: RunState, config: Config, rows: int) -> list[str]:
    if (wanted := state.wanted_steps(config, rows)) >= state.step:
        return []
    key = "max_steps" if config.max_steps else "num_train_epochs"
    return [
        f"warning: {key}={getattr(config, key)} ends at step {max(wanted, 1)}, but the run has reached step "
        f"{state.step}, and final/ is the model of step {state.step}. For an earlier one, add resume=CHECKPOINT."
    ]


def check_inputs_stay(config: Config, source: ModelSource, is_under_way: bool) -> list[str]:
    """A run replaces its own final/ and checkpoints, so a new one may not depend on them. One under way is warned."""
    inputs = {
        "The adapter's base model": source.files.location if source.adapter else None,
        **objective_of(config).other_models(source),
        "model_name_or_path": source.location,
    }
    for role, address in inputs.items():
        name = address and _own_folder(address, config)
        # Weights that the run only starts from have been read for the last time when final/ is replaced.
        if not address or not name or (name == FINAL and role == "model_name_or_path"):
            continue
        danger = f"{role}, {address}, is this run's own {name}, which a save may move or remove."
        if is_under_way:
            return [f"warning: {danger} Copy that model elsewhere, and name the copy."]
        key = "aws_output_bucket" if address.startswith("s3://") else "output_dir"
        raise UserError(f"{danger} Give the run another {key}, or copy that model elsewhere.")
    return []


def _own_folder(address: str, config: Config) -> str | None:
    """The name of the run's final/ or checkpoint that holds `address`."""
    if address.startswith("s3://"):
        path, root = Path(address), config.aws_output_bucket and Path(config.aws_output_bucket)
    else:
        path, root = (Path(os.path.expanduser(each)).resolve() for each in (address, config.require("output_dir")))
    parts = path.relative_to(root).parts if root and path.is_relative_to(root) else ()
    return parts[0] if parts and is_run_folder(parts[0]) else None
