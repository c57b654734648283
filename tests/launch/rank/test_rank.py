"""How ranks start, fail and leave together."""

import os

import pytest
import torch

from pipetune.general_util.errors import UserError
from support.ranks import PerRank, run, train


def report(config, world, console):
    import deepspeed.comm

    total = torch.tensor([world.rank + 1.0])
    deepspeed.comm.all_reduce(total)
    print("a library's chatter")
    console.say(f"sum {total.item()} hosts {world.hosts} local {world.channel.gather(world.local_rank)}")


def fail_on_last_rank(config, world, console):
    if world.rank == world.size - 1:
        if config.exp_name == "killed":
            os.kill(os.getpid(), 9)
        raise {"mistake": UserError, "bug": ZeroDivisionError, "exit": SystemExit}[config.exp_name]("the cause")
    world.channel.barrier()


def test_ranks_join_and_only_rank_0_speaks(tmp_path):
    result = train(3, report, hosts=["a", "a", "b"], output_dir=tmp_path)
    assert result.output == "sum 6.0 hosts ['a', 'a', 'b'] local [0, 1, 0]\n"
    for rank in range(3):
        assert "a library's chatter" in (tmp_path / "logs" / f"rank-{rank}.log").read_text()
    assert os.listdir(tmp_path) == ["logs"]


def test_one_rank_needs_no_launcher(tmp_path):
    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT"])
    assert "sum 1.0" in train(1, report, env=unset, output_dir=tmp_path).output


def test_one_ranks_mistake_ends_all_and_names_its_host(tmp_path):
    result = run(3, fail_on_last_rank, hosts=["a", "a", "b"], output_dir=tmp_path, exp_name="mistake")
    result.refused("the cause", "rank 2 on b")


@pytest.mark.parametrize("kind", ["bug", "exit"])
def test_a_crash_ends_all_and_its_traceback_is_shown_once(tmp_path, kind):
    result = run(3, fail_on_last_rank, output_dir=tmp_path, exp_name=kind)
    result.ended_with(1, "rank 2 on", "the cause", "in fail_on_last_rank")
    assert result.output.count("Traceback") == 1


def test_a_killed_rank_is_named_instead_of_its_neighbours_errors(tmp_path):
    result = run(3, fail_on_last_rank, hosts=["a", "a", "b"], output_dir=tmp_path, exp_name="killed")
    assert result.statuses == [1, 1, -9]
    assert result.output.startswith("error: rank 2 on b died")
    assert len(result.output.splitlines()) == 1


def test_a_bad_setting_on_one_host_reaches_all(tmp_path):
    run(2, report, hosts=["a", "b"], output_dir=tmp_path, seed=PerRank([1, -1])).refused("seed", "rank 1 on b")


def test_hosts_may_give_a_loss_other_paths_but_not_other_numbers(tmp_path):
    losses = [
        {"_target_": "m.f", "table": "/a", "smoothing": 0.1},
        {"_target_": "m.f", "table": "/b", "smoothing": 0.1},
    ]
    train(2, report, hosts=["a", "b"], output_dir=tmp_path, pp_loss_fn=PerRank(losses))
    losses[1]["smoothing"] = 0.2
    result = run(2, report, hosts=["a", "b"], output_dir=tmp_path, pp_loss_fn=PerRank(losses))
    result.refused("pp_loss_fn.smoothing is 0.1 for rank 0 on a, but 0.2 for rank 1 on b")


def test_an_output_dir_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    run(2, report, output_dir=tmp_path / "file" / "run").refused("output_dir", "Not a directory")
