"""The mesh against DeepSpeed's topology."""

import itertools
from types import SimpleNamespace

import pytest

from pipetune.engine.parallel.mesh import CONTEXT, COPIES, DATA, PIPE, TENSOR, Mesh

SIZES = {PIPE: 3, DATA: 2, TENSOR: 4}
THEIRS = {PIPE: "pipe", DATA: "data", TENSOR: "model"}
MESHES = [Mesh.of(**{axis: SIZES[axis] for axis in axes}) for axes in itertools.permutations(SIZES)]


@pytest.mark.parametrize("mesh", MESHES, ids=lambda mesh: "-".join(mesh.axes))
def test_ranks_and_groups_are_deepspeeds(mesh):
    theirs = mesh.topology()
    for axis, name in THEIRS.items():
        assert sorted(mesh.groups(axis)) == sorted(theirs.get_axis_comm_lists(name))
        assert mesh.ranks_at(**{axis: 1}) == sorted(theirs.filter_match(**{name: 1}))
        for rank in range(24):
            place = theirs.get_coord(rank)._asdict()
            assert mesh.coordinate(rank, axis) == place[name]
            assert mesh.group(rank, axis) == [theirs.get_rank(**place | {name: each}) for each in range(SIZES[axis])]


def test_deepspeeds_data_axis_has_all_copies_of_a_weight():
    mesh = Mesh.of(data=2, pipe=3, **{CONTEXT: 2, TENSOR: 2})
    assert sorted(mesh.topology().get_axis_comm_lists("data")) == sorted(mesh.groups(*COPIES))


@pytest.mark.parametrize("mesh", MESHES[::5])
def test_a_sum_counts_only_the_named_axes(mesh):
    def total(value, **arguments):
        return sum(mesh.sum(SimpleNamespace(rank=rank, sum=list), [value(rank)], **arguments)[0] for rank in range(24))

    assert total(lambda rank: 1, over=[DATA]) == 2
    assert total(lambda rank: 1, over=[PIPE, DATA]) == 6
    assert total(lambda rank: 10 ** mesh.coordinate(rank, PIPE), over=[DATA], pipe=2) == 200
