"""Telling whether a checkpoint belongs to this model, this data and this kind of optimiser."""

import json
from typing import Any

from ..data.dataset import Summary
from ..general_util.config import Config
from ..general_util.distributed import World
from ..general_util.errors import UserError
from ..models.source import ModelSource
from .layout import Layout

# The fingerprint covers their effect. They are stored, unless they have these values, so that a refusal can name them.
SELECTING = {
    "train_weights": None,
    "eval_fraction": 0.0,
    "train_on": "replies",
    "too_long": "truncate",
    "objective": "sft",
}


def describe_data(config: Config, summary: Summary) -> dict[str, Any]:
    """All that decides the rows and their order."""
    settings = {key: getattr(config, key) for key in ("max_seq_length", "packing", "shuffle", "seed")}
    settings |= {key: getattr(config, key) for key, usual in SELECTING.items() if getattr(config, key) != usual}
    settings |= {"dpo.reference": config.dpo.reference} if config.dpo.reference else {}
    return settings | {"examples": summary.examples, "rows": summary.rows, "fingerprint": summary.fingerprint}


def describe_model(source: ModelSource, layout: Layout, world: World, known: dict[str, Any] | None) -> dict[str, Any]:
    """Collective. `known` is a checkpoint's description, which spares a resumed run the download of the weights."""
    described = json.loads(json.dumps({"name": source.name, "architecture": source.architecture()}))
    with world.patient():
        if digest := world.channel.gather(source.adapter_checksum() if world.rank == 0 else None)[0]:
            described["adapter"] = digest
    # An adapter's checkpoint has no base in it, so that is read again, and may have changed.
    if known and known["name"] == source.name and not source.adapter and all(world.channel.gather(source.files.remote)):
        return described | {"checksum": known["checksum"]}
    last_block, grid = source.layer_count - 2, layout.grid
    checksum = None
    if grid.replica_of(world.rank) == 0 and last_block in layout.layers(grid.stage_of(world.rank)):
        with world.patient():
            checksum = source.base_checksum()
    checksum = next(filter(None, world.channel.gather(checksum)))
    source.check_base(checksum)
    return described | {"checksum": checksum}


def check_model(stored: dict[str, Any], ours: dict[str, Any], where: str) -> None:
    changes = _changes(stored["architecture"], {"lora": None} | ours["architecture"])
    if changes or any(stored.get(key) != ours.get(key) for key in ("checksum", "adapter")):
        raise _refusal(where, f"started from another model, {stored['name']}", changes or "its weights differ")


def check_data(stored: dict[str, Any], ours: dict[str, Any], where: str) -> None:
    if change := data_change(stored, ours):
        refusal = _refusal(where, "was trained on other data, or in another order", change)
        raise UserError(f"{refusal} To keep its weights, optimiser and step on this data, set on_data_change=continue.")


def data_change(stored: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """How two descriptions of the data differ, in words."""
    ours = {"dpo.reference": None} | ours
    changes = _changes(stored, {key: value for key, value in ours.items() if key not in (*SELECTING, "fingerprint")})
    if not changes and stored["fingerprint"] == ours["fingerprint"]:
        return None
    selecting = _changes(SELECTING | stored, {key: ours.get(key, usual) for key, usual in SELECTING.items()})
    return (
        "; ".join(filter(None, [selecting, changes]))
        or "train_file, the tokenizer, the chat template or pipetune's reading of these rows has changed"
    )


def check_optimizer(stored: str, ours: str, where: str) -> None:
    if (stored == "sgd") != (ours == "sgd"):
        raise _refusal(where, "has another optimiser's state", f"optimizer was {stored}, and is {ours}")


def _changes(stored: dict[str, Any], ours: dict[str, Any]) -> str:
    return "; ".join(
        f"{key} was {stored.get(key)}, and is {new}" for key, new in ours.items() if stored.get(key) != new
    )


def _refusal(where: str, what: str, detail: str) -> UserError:
    return UserError(
        f"Cannot resume: {where} {what} ({detail}). Undo the change to go on. To start from its weights alone, set "
        f"model_name_or_path={where} and a new output_dir. To start afresh, set resume=null or a new output_dir."
    )
