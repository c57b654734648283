"""The mesh against DeepSpeed's topology, with a third axis as tensor parallelism would add it."""

import itertools
from types import SimpleNamespace

import pytest

from pipetune.engine.parallel.mesh import DATA, PIPE, Mesh

SIZES = {PIPE: 3, DATA: 2, "model": 4}
MESHES = [Mesh.of(**{axis: SIZES[axis] for axis in axes}) for axes in itertools.permutations(SIZES)]


@pytest.mark.parametrize("mesh", MESHES, ids=lambda mesh: "-".join(mesh.axes))
def test_ranks_and_groups_are_deepspeeds(mesh):
    theirs = mesh.topology()
    for axis in SIZES:
        assert sorted(mesh.groups(axis)) == sorted(theirs.get_axis_comm_lists(axis))
        assert mesh.ranks_at(**{axis: 1}) == theirs.filter_match(**{axis: 1})
        for rank in range(24):
            place = theirs.get_coord(rank)._asdict()
            assert mesh.coordinate(rank, axis) == place[axis]
            assert mesh.group(rank, axis) == [theirs.get_rank(**place | {axis: each}) for each in range(SIZES[axis])]


@pytest.mark.parametrize("mesh", MESHES[::5])
def test_a_sum_counts_only_the_named_axes(mesh):
    def total(value, **arguments):
        return sum(mesh.sum(SimpleNamespace(rank=rank, sum=list), [value(rank)], **arguments)[0] for rank in range(24))

    assert total(lambda rank: 1, over=[DATA]) == 2
    assert total(lambda rank: 1, over=[PIPE, DATA]) == 6
    assert total(lambda rank: 10 ** mesh.coordinate(rank, PIPE), over=[DATA], pipe=2) == 200
