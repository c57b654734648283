"""Stop requests, stalls and lost ranks, as the ranks handle them under any launcher."""

import ctypes
import multiprocessing
import os
import signal
import socket
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from pipetune.commands import main as cli
from pipetune.general_util.errors import Stopped
from pipetune.launch.control import signals, spot_notice
from pipetune.launch.control.rank_env import LISTENER_VARIABLE
from pipetune.launch.control.signals import Interrupts
from pipetune.launch.rank import coordinator
from support import idle
from support.commands import wait_for
from support.metadata import metadata_server
from support.ranks import Job, PerRank, run, train


def waiting_job(tmp_path, action="wait", ranks=2, **settings):
    job = Job(ranks, idle.work, **dict(output_dir=tmp_path, exp_name=action) | settings)
    return job.wait_until(lambda: "ready" in job.output)


@pytest.fixture(autouse=True)
def _no_sleepers_left(tmp_path):
    yield
    for child in idle.survivors(tmp_path):
        child.kill()


@pytest.mark.parametrize("number, reason", [(signal.SIGINT, "Ctrl-C"), (signal.SIGTERM, "SIGTERM")])
def test_a_signal_to_one_rank_stops_all(tmp_path, number, reason):
    with waiting_job(tmp_path) as job:
        job.signal(number, rank=1)
        assert job.wait().ended_with(75).output.count(f"Stopped by {reason}.") == 1


def test_only_a_second_ctrl_c_stops_at_once(tmp_path):
    with waiting_job(tmp_path, "hang") as job:
        job.signal(signal.SIGINT, rank=1)
        job.wait_until(lambda: "Asked to stop by Ctrl-C" in job.output)
        time.sleep(Interrupts.ECHO_SECONDS)
        job.signal(signal.SIGTERM)  # as DeepSpeed's launcher adds
        job.signal(signal.SIGINT, rank=1)
        job.wait().ended_with(130, "second Ctrl-C")
    wait_for(lambda: not idle.survivors(tmp_path))


def test_one_ctrl_c_that_arrives_twice_counts_once(monkeypatch):
    interrupts = Interrupts()
    for now, number, repeated in [(7.0, 2, False), (7.001, 2, False), (8.0, 15, False), (9.0, 2, True)]:
        with monkeypatch.context() as patch:
            patch.setattr(signals, "time", SimpleNamespace(monotonic=partial(float, now)))
            interrupts.note(number)
        assert interrupts.repeated == repeated


def test_pipetune_stop_reaches_a_running_job_and_no_later_one(tmp_path, capsys):
    assert cli.main(["stop", str(tmp_path)]) == 2
    with waiting_job(tmp_path, output_dir=PerRank([tmp_path / "a", tmp_path / "b"]), hosts=["a", "b"]) as job:
        assert cli.main(["stop", str(tmp_path / "b")]) == 0
        job.wait().ended_with(75, "Stopped by `pipetune stop`")
    assert cli.main(["stop", str(tmp_path / "b")]) == 2
    assert "No job on this host" in capsys.readouterr().err
    train(1, take_a_second, output_dir=tmp_path / "b")


def take_a_second(config, world, console):
    time.sleep(1)
    if world.stop_request():
        raise Stopped("A request was heard.")


def quick_polls():
    spot_notice.POLL_SECONDS = 0.05


def test_a_spot_notice_on_one_host_stops_all(tmp_path):
    with metadata_server(tmp_path / "never") as safe, metadata_server(tmp_path / "notice") as doomed:
        env = {name: PerRank([safe.env[name], doomed.env[name]]) for name in safe.env}
        env["http_proxy"] = safe.env["AWS_EC2_METADATA_SERVICE_ENDPOINT"]  # it would answer for the wrong host
        with waiting_job(tmp_path, hosts=["a", "b"], env=env, prepare=quick_polls, spot_notice=True) as job:
            job.wait_until(lambda: doomed.replies.count(404) >= 2)
            (tmp_path / "notice").touch()
            job.wait().ended_with(75, "Stopped by an EC2 spot notice for b")


def test_the_metadata_is_left_alone_unless_asked_for(tmp_path):
    with metadata_server(tmp_path) as server:
        train(1, take_a_second, env=server.env, output_dir=tmp_path)
        assert server.replies == []


def test_spot_notices_that_could_never_be_heard_are_refused(tmp_path):
    env = {"AWS_EC2_METADATA_DISABLED": "true"}
    run(2, take_a_second, env=env, output_dir=tmp_path, spot_notice=True).refused("AWS_EC2_METADATA_DISABLED")


def test_metadata_that_cannot_be_read_is_reported_and_the_job_goes_on(tmp_path):
    with metadata_server(tmp_path) as server:
        env = {name: f"{address}/wrong" for name, address in server.env.items()}
        with waiting_job(tmp_path, ranks=1, env=env, prepare=quick_polls, spot_notice=True) as job:
            job.wait_until(lambda: len(server.replies) > 6)
            job.signal(signal.SIGTERM)
            assert job.wait().ended_with(75, "SIGTERM").output.count("cannot read the instance metadata") == 1


def load_for_ever(config, world, console):
    if world.rank == 0:
        with world.interruptible():
            console.say("ready")
            time.sleep(1000)
    world.channel.barrier()


def test_a_request_before_training_ends_the_job_at_once(tmp_path):
    with Job(2, load_for_ever, output_dir=tmp_path) as job:
        job.wait_until(lambda: "ready" in job.output).signal(signal.SIGTERM, rank=1)
        job.wait().ended_with(75, "Stopped by SIGTERM before training began")


def terminate_a_worker(config, world, console):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    worker = context.Process(target=lambda: (started.set(), time.sleep(1000)))
    worker.start()
    started.wait()
    worker.terminate()
    worker.join()
    take_a_second(config, world, console)


def test_a_signal_to_a_forked_worker_is_no_request(tmp_path):
    train(1, terminate_a_worker, output_dir=tmp_path)


def deadlock(config, world, console):
    world.channel.receive(1 - world.rank)


def test_a_stall_ends_the_job_with_each_ranks_stack_in_its_log(tmp_path):
    run(2, deadlock, output_dir=tmp_path, stall_seconds=3).ended_with(1, "stalled", "stall_seconds")
    for rank in range(2):
        assert "in receive" in (tmp_path / "logs" / f"rank-{rank}.log").read_text()


def freeze_rank_0(config, world, console):
    if world.rank == 0:
        ctypes.PyDLL(None).sleep(1000)  # keeps the interpreter's lock, so no thread of this rank runs
    world.channel.barrier()


@pytest.mark.slow
def test_a_frozen_rank_0_ends_the_job_too_and_leaves_its_stack(tmp_path):
    run(2, freeze_rank_0, output_dir=tmp_path, stall_seconds=2).ended_with(1, "rank 0 on")
    assert "in freeze_rank_0" in (tmp_path / "logs" / "rank-0.log").read_text()


def take_long(config, world, console):
    if world.rank == 0:
        with world.no_stall_timeout():
            time.sleep(5)
    world.channel.barrier()
    for _ in range(50 * world.rank):  # rank 0 has finished, and waits
        time.sleep(0.1)
        world.heartbeat()


@pytest.mark.slow
def test_a_patient_phase_or_one_ranks_progress_is_no_stall(tmp_path):
    train(2, take_long, output_dir=tmp_path, stall_seconds=4)


def test_the_loss_of_rank_0_is_named_once(tmp_path):
    with waiting_job(tmp_path, "hang", ranks=3, hosts=["a", "a", "a"]) as job:
        job.kill(0)
        result = job.wait()
    assert result.statuses == [-9, 1, 1]
    assert result.output.count("error: ") == result.output.count("rank 0 on a died") == 1


def never_join(rank):
    coordinator.JOIN_SECONDS = 6
    if os.environ["RANK"] == str(rank):
        os._exit(1)


@pytest.mark.slow
def test_a_rank_that_never_joins_is_named(tmp_path):
    run(2, idle.work, partial(never_join, 1), output_dir=tmp_path).ended_with(1, "rank 1 did not join")


def forget_listener():
    del os.environ[LISTENER_VARIABLE]


def test_a_master_port_that_is_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other_job:
        port = other_job.getsockname()[1]
        result = run(1, idle.work, forget_listener, env={"WORLD_SIZE": 2, "MASTER_PORT": port}, output_dir=tmp_path)
    result.refused(f"Port {port}", "is in use")


def test_ranks_with_different_settings_are_refused(tmp_path):
    result = run(2, idle.work, hosts=["a", "b"], output_dir=tmp_path, max_steps=PerRank([5, 6]))
    result.refused("max_steps is 5 for rank 0 on a, but 6 for rank 1 on b")


def describe_set_up(config, world, console):
    import deepspeed.comm
    import torch

    timeout = deepspeed.comm.new_group([0, 1])._get_backend(world.device).options._timeout
    console.say(f"{world.hosts}, {timeout.days} days, {torch.get_num_threads()} thread, {dist.get_backend()}")
    assert not psutil.Process().cpu_times().children_user, "DeepSpeed has run a compiler"


def test_hosts_of_one_name_stay_apart_and_deepspeeds_groups_do_not_time_out(tmp_path):
    env = {"CROSS_RANK": PerRank([0, 1]), "LOCAL_RANK": 0, "LOCAL_SIZE": 1}
    result = train(2, describe_set_up, hosts=["node", "node"], env=env, output_dir=tmp_path)
    assert result.output == "['node#0', 'node#1'], 7 days, 1 thread, gloo\n"
