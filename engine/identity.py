"""Telling whether a checkpoint belongs to this model, this data and this kind of optimiser."""

import hashlib
import json
from typing import Any

import torch

from ..data.dataset import Summary
from ..general_util.config import Config
from ..general_util.distributed import World
from ..general_util.errors import UserError
from ..models.source import ModelSource
from .layout import Layout

# The fingerprint covers their effect. They are stored, unless they have these values, so that a refusal can name them.
SELECTING = {"train_weights": None, "eval_fraction": 0.0, "train_on": "replies", "too_long": "truncate"}


def describe_data(config: Config, summary: Summary) -> dict[str, Any]:
    """All that decides the rows and their order."""
    settings = {key: getattr(config, key) for key in ("max_seq_length", "packing", "shuffle", "seed")}
    settings |= {key: getattr(config, key) for key, usual in SELECTING.items() if getattr(config, key) != usual}
    return settings | {"examples": summary.examples, "rows": summary.rows, "fingerprint": summary.fingerprint}


def describe_model(source: ModelSource, layout: Layout, world: World, known: dict[str, Any] | None) -> dict[str, Any]:
    """Collective. `known` is a checkpoint's description, which spares a resumed run the download of the weights."""
    described = json.loads(json.dumps({"name": source.name, "architecture": source.architecture()}))
    if known and known["name"] == source.name and all(world.channel.gather(source.files.remote)):
        return described | {"checksum": known["checksum"]}
    last_block, grid = source.layer_count - 2, layout.grid
    checksum = None
    if grid.replica_of(world.rank) == 0 and last_block in layout.layers(grid.stage_of(world.rank)):
        with world.patient():
            checksum = _checksum(source, last_block)
    return described | {"checksum": next(filter(None, world.channel.gather(checksum)))}


def check_model(stored: dict[str, Any], ours: dict[str, Any], where: str) -> None:
    changes = _changes(stored["architecture"], ours["architecture"])
    if changes or stored["checksum"] != ours["checksum"]:
        raise _refusal(where, f"started from another model, {stored['name']}", changes or "its weights differ")


def check_data(stored: dict[str, Any], ours: dict[str, Any], where: str) -> None:
    changes = _changes(stored, {key: value for key, value in ours.items() if key not in (*SELECTING, "fingerprint")})
    if changes or stored["fingerprint"] != ours["fingerprint"]:
        selecting = _changes(SELECTING | stored, {key: ours.get(key, usual) for key, usual in SELECTING.items()})
        changes = "; ".join(filter(None, [selecting, changes]))
        detail = changes or "train_file, the tokenizer or the chat template has changed"
        raise _refusal(where, "was trained on other data, or in another order", detail)


def check_optimizer(stored: str, ours: str, where: str) -> None:
    if (stored == "sgd") != (ours == "sgd"):
        raise _refusal(where, "has another optimiser's state", f"optimizer was {stored}, and is {ours}")


def _checksum(source: ModelSource, layer: int) -> str:
    checksum = hashlib.sha256()
    for name in sorted(source.shapes(layer)):
        # In bf16, so that shards that were cast to it count as the same model.
        checksum.update(source.read(name).to(torch.bfloat16).contiguous().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _changes(stored: dict[str, Any], ours: dict[str, Any]) -> str:
    return "; ".join(f"{key} was {stored[key]}, and is {ours[key]}" for key in ours if stored[key] != ours[key])


def _refusal(where: str, what: str, detail: str) -> UserError:
    return UserError(
        f"Cannot resume: {where} {what} ({detail}). Undo the change to go on. To start from its weights alone, set "
        f"model_name_or_path={where} and a new output_dir. To start afresh, set resume=null or a new output_dir."
    )
