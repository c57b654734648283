"""The state that a run goes on with, from a checkpoint's, and what the user should know about that."""

import os
from dataclasses import replace
from pathlib import Path

from ..checkpoint import folders
from ..checkpoint.archive import Saved
from ..data.loader import Position
from ..general_util.config import Config
from ..general_util.errors import UserError
from ..models.source import ModelSource
from .identity import check_data, check_model, check_optimizer, data_change
from .run_state import RunState


def continued_state(saved: Saved, fresh: RunState, config: Config) -> tuple[RunState, list[str]]:
    """`fresh` describes this job's model, data and batch. Refuses a checkpoint of another run."""
    before, notes = RunState.from_json(saved.state), []
    check_model(before.model, fresh.model, saved.where)
    if config.on_data_change == "error":
        check_data(before.data, fresh.data, saved.where)
    check_optimizer(saved.state["optimizer"]["name"], config.optimizer, saved.where)
    state = replace(before, model=fresh.model, batch=fresh.batch, settings=fresh.settings)
    if change := data_change(before.data, fresh.data):
        state = replace(state, data=fresh.data, position=Position())
        notes.append(
            f"The data differs ({change}). With on_data_change=continue, the weights, the optimiser and step "
            f"{state.step} are kept, and the run starts at the new data's first epoch."
        )
    return state if saved.own else replace(state, run_id=fresh.run_id, best=None), notes


def overshoot_warning(state: RunState, config: Config, rows: int) -> list[str]:
    if (wanted := state.wanted_steps(config, rows)) >= state.step:
        return []
    key = "max_steps" if config.max_steps else "num_train_epochs"
    return [
        f"warning: {key}={getattr(config, key)} ends at step {max(wanted, 1)}, but the run has reached step "
        f"{state.step}, and final/ is the model of step {state.step}. For an earlier one, add resume=CHECKPOINT."
    ]


def check_inputs_stay(config: Config, source: ModelSource) -> None:
    """A run replaces its own final/ and checkpoints, and removes old ones, so it cannot depend on one of them."""
    inputs = {
        "The adapter's base model": source.adapter and source.files.location,
        "DPO's reference": config.objective == "dpo" and (config.dpo.reference or source.location),
        "model_name_or_path": source.location,
    }
    for role, address in inputs.items():
        name = address and _own_folder(address, config)
        # Weights that the run only starts from have been read for the last time when final/ is replaced.
        if name and not (name == folders.FINAL and role == "model_name_or_path"):
            raise UserError(
                f"{role}, {address}, is this run's own {name}, which a save would move or remove. Give the run another "
                f"{'aws_output_bucket' if address.startswith('s3://') else 'output_dir'}, or copy that model elsewhere."
            )


def _own_folder(address: str, config: Config) -> str | None:
    """The name of the run's final/ or checkpoint that holds `address`."""
    if address.startswith("s3://"):
        path, root = Path(address), config.aws_output_bucket and Path(config.aws_output_bucket)
    else:
        path, root = (Path(os.path.expanduser(each)).resolve() for each in (address, config.require("output_dir")))
    parts = path.relative_to(root).parts if root and path.is_relative_to(root) else ()
    return parts[0] if parts and folders.is_run_folder(parts[0]) else None
