"""Telling whether a checkpoint belongs to this model."""

import json
from typing import Any

from ..general_util.distributed import World
from ..general_util.errors import UserError
from ..models.source import ModelSource
from .layout import Layout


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
    before, now = stored["architecture"], {"lora": None} | ours["architecture"]
    changes = "; ".join(
        f"{key} was {before.get(key)}, and is {new}" for key, new in now.items() if before.get(key) != new
    )
    if changes or any(stored.get(key) != ours.get(key) for key in ("checksum", "adapter")):
        raise UserError(
            f"Cannot resume: {where} started from another model, {stored['name']} ({changes or 'its weights differ'}). "
            f"Undo the change to go on. To start from its weights alone, set model_name_or_path={where} and a new "
            "output_dir. To start afresh, set resume=null or a new output_dir."
        )
