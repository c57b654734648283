"""Telling whether a model is the one that a run started from, or that an adapter was trained on."""

import json
from typing import Any

from pipetune.engine.parallel.layout import Layout
from pipetune.general_util.distributed import World
from pipetune.general_util.errors import UserError
from pipetune.models.io.checksums import differing_layers
from pipetune.models.source import ModelSource


def describe_model(source: ModelSource, layout: Layout, world: World, known: dict[str, Any] | None) -> dict[str, Any]:
    """Collective. `known` is a checkpoint's description, which spares a resumed run the reading of the weights."""
    described = json.loads(json.dumps({"name": source.name, "architecture": source.architecture()}))
    described["location"] = source.location
    known = known or {}
    described |= {key: known[key] for key in known.keys() & {"reference"}}
    # Hosts may have the model at different paths, and all ranks must take the same branch.
    same_name, remote = zip(*world.channel.gather((known.get("name") == source.name, source.files.remote)), strict=True)
    # An adapter's checkpoint has no base in it, so that is read again, and may have changed.
    if not all(same_name) or source.adapter:
        return described | weight_checksums(source, layout, world)
    described |= {key: known[key] for key in known.keys() & {"checksum", "layers"}}
    if all(remote):
        return described
    return described | weight_checksums(source, layout, world, by_layer=False)


def weight_checksums(source: ModelSource, layout: Layout, world: World, by_layer: bool = True) -> dict[str, Any]:
    """Collective. The last block's `checksum`, one for each of the `layers`, and one of a stored `adapter`.

    A stored adapter on another base than its own is refused. Random weights follow from the seed, so one block tells.
    """
    last_block, by_layer = source.layer_count - 2, by_layer and source.weights is not None
    wanted = [layer for layer in _own_share(layout, world) if by_layer or layer == last_block]
    with world.no_stall_timeout():
        adapter = source.adapter_checksum() if world.rank == 0 else None
        shares = world.channel.gather((adapter, {layer: source.layer_checksum(layer) for layer in wanted}))
    found = {layer: checksum for _, share in shares for layer, checksum in share.items()}
    source.check_base(found[last_block], found)
    checksums: dict[str, Any] = {"checksum": found[last_block]}
    if by_layer:
        checksums["layers"] = [found[layer] for layer in range(source.layer_count)]
    return checksums | ({"adapter": shares[0][0]} if shares[0][0] else {})


def _own_share(layout: Layout, world: World) -> list[int]:
    """DeepSpeed gives every replica the first one's weights, so the ranks on its host divide a stage's layers."""
    grid = layout.grid
    stage = grid.stage_of(world.rank)
    ranks = [grid.rank_of(stage, replica) for replica in range(grid.replicas)]
    readers = [rank for rank in ranks if world.hosts[rank] == world.hosts[ranks[0]]]
    return layout.layers(stage)[readers.index(world.rank) :: len(readers)] if world.rank in readers else []


def weights_differ(stored: dict[str, Any], ours: dict[str, Any]) -> str:
    """How two sets of checksums differ, or an empty string. One without `layers` tells only of its last block."""
    have_layers = stored.get("layers") and ours.get("layers")
    if have_layers and (layers := differing_layers(stored["layers"], dict(enumerate(ours["layers"])))):
        return f"its weights differ in {layers}"
    return "its weights differ" if any(stored.get(key) != ours.get(key) for key in ("checksum", "adapter")) else ""


def check_model(stored: dict[str, Any], ours: dict[str, Any], where: str) -> None:
    before, now = stored["architecture"], {"lora": None} | ours["architecture"]
    changes = "; ".join(
        f"{key} was {before.get(key)}, and is {new}" for key, new in now.items() if before.get(key) != new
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
