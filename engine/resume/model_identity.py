"""Telling whether a model is the one that a run started from, or that an adapter was trained on."""

import json
from typing import Any

from pipetune.checkpoint.card.origin import origin_of
from pipetune.engine.parallel.layout import Layout
from pipetune.engine.pipeline.checksums import weight_checksums, weights_differ
from pipetune.general_util.distributed import World
from pipetune.general_util.errors import UserError
from pipetune.models.source import ModelSource


def describe_model(source: ModelSource, layout: Layout, world: World, known: dict[str, Any] | None) -> dict[str, Any]:
    """Collective. `known` is a checkpoint's description, which spares a resumed run the reading of the weights."""
    described = json.loads(json.dumps({"name": source.name, "architecture": source.architecture()}))
    described["location"] = source.location
    known = known or {}
    if not known and world.rank == 0:  # Its description is the one that is saved.
        with world.no_stall_timeout():
            described["origin"] = origin_of(source)
    described |= {key: known[key] for key in known.keys() & {"reference", "dpo_start", "origin"}}
    # Hosts may have the model at different paths, and all ranks must take the same branch.
    same_name, remote = zip(*world.channel.gather((known.get("name") == source.name, source.files.remote)), strict=True)
    # An adapter's checkpoint has no base in it, so that is read again, and may have changed.
    if not all(same_name) or source.adapter:
        return described | weight_checksums(source, layout, world)
    described |= {key: known[key] for key in known.keys() & {"checksum", "layers"}}
    if all(remote):
        return described
    return described | weight_checksums(source, layout, world, by_layer=False)


def check_model(stored: dict[str, Any], ours: dict[str, Any], where: str) -> None:
    before, now = stored["architecture"], {"lora": None, "quantize": None} | ours["architecture"]
    changes = "; ".join(
        f"{key} was {before.get(key)}, and is {new}"
        for key, new in now.items()
        if before.get(key) != new
        if key in before or key in ("lora", "quantize")  # A later transformers may know more keys.
    )
    if not now["lora"] and stored.get("layers") and ours.get("layers"):
        # The checkpoint has all weights, and shards that were converted with new tokens have other tables.
        ours = ours | {"layers": [stored["layers"][0], *ours["layers"][1:-1], stored["layers"][-1]]}
    if detail := changes or weights_differ(stored, ours):
        raise UserError(
            f"Cannot resume: {where} started from another model, {stored['name']} ({detail}). Undo the change to go "
            f"on. To start from its weights alone, set model_name_or_path={where} and a new output_dir. To start "
            "afresh, set resume=null or a new output_dir."
        )
