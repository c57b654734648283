"""Checksums of a model's stored weights, to which each rank contributes the layers of its own stage."""

from typing import Any

from pipetune.engine.parallel.layout import Layout
from pipetune.general_util.distributed import World
from pipetune.models.io.checksums import differing_layers
from pipetune.models.source import ModelSource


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
    """DeepSpeed gives every copy the first one's weights, so the ranks on its host divide a stage's layers."""
    grid = layout.grid
    stage = grid.stage_of(world.rank)
    ranks = grid.mesh.ranks_at(pipe=stage)
    readers = [rank for rank in ranks if world.hosts[rank] == world.hosts[ranks[0]]]
    return layout.layers(stage)[readers.index(world.rank) :: len(readers)] if world.rank in readers else []


def weights_differ(stored: dict[str, Any], ours: dict[str, Any]) -> str:
    """How two sets of checksums differ, or an empty string. One without `layers` tells only of its last block."""
    have_layers = stored.get("layers") and ours.get("layers")
    if have_layers and (layers := differing_layers(stored["layers"], dict(enumerate(ours["layers"])))):
        return f"its weights differ in {layers}"
    return "its weights differ" if any(stored.get(key) != ours.get(key) for key in ("checksum", "adapter")) else ""
