"""The three launchers on one host, and the supervisor behind `pipetune train`."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import pytest

from pipetune.general_util.config.loading import load_config
from pipetune.launch.control.signals import Interrupts
from support import idle
from support.commands import BIN, REPOSITORY, TESTS, Command, overrides, reserved_port, wait_for
from support.reference import assert_same_update, train_plainly

TRAINER = REPOSITORY / "trainer_pipe.py"


def supervise(folder, actions, *options):
    command = [sys.executable, "-m", "support.idle", "supervise", *options]
    return Command(*command, f"output_dir={folder}", f"exp_name={actions}")


@pytest.mark.quick_cases("torchrun")
@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_another_launcher_starts_the_run(launcher, settings, tmp_path):
    with reserved_port() as port:
        ranks = "--num_accelerators=2" if launcher == "deepspeed" else "--nproc_per_node=2"
        command = Command(BIN / launcher, ranks, f"--master_port={port}", TRAINER, *overrides(settings), cwd=tmp_path)
        assert command.ends_with(0, "2 stages x").count("step 3/3") == 1
    assert_same_update(settings["output_dir"] / "final", train_plainly(settings))


@pytest.mark.slow
def test_our_folders_hide_no_package_of_the_users(settings, tmp_path):
    names = ["data", "models", "engine"]
    for name in names:
        (tmp_path / name).mkdir()  # Without an __init__.py, it loses to any package of that name on the path.
        (tmp_path / name / "mine.py").write_text(f"class Mark:\n    def on_step(self, event): open('{name}.ran', 'w')")
    callbacks = f"callbacks=[{','.join(f'{{_target_:{name}.mine.Mark}}' for name in names)}]"
    with reserved_port() as port:
        launcher = [BIN / "deepspeed", "--num_accelerators=1", f"--master_port={port}"]
        Command(*launcher, TRAINER, *overrides(settings), callbacks, cwd=tmp_path).ends_with(0)
    assert {path.stem for path in tmp_path.glob("*.ran")} == set(names)


@pytest.mark.slow
def test_a_bad_key_under_a_launcher_is_shown_once(tmp_path):
    with reserved_port() as port:
        command = Command(BIN / "deepspeed", "--num_accelerators=2", f"--master_port={port}", TRAINER, "sead=1")
        output = command.ends_with(2)
    assert output.count("Did you mean seed?") == 1 and "Traceback" not in output


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the sources, so that building leaves nothing in the real one."""
    folder = tmp_path_factory.mktemp("checkout")
    packages = {path.parent.name for path in REPOSITORY.glob("*/__init__.py")} - {"tests"}
    for package in packages | {"conf"}:
        shutil.copytree(REPOSITORY / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(lambda path: path.is_file() and path.name != ".git", REPOSITORY.iterdir()):
        shutil.copy(file, folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "--no-verify", "-m", "Sources"]):
        subprocess.run([*git, *step], check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("source, ranks", [("wheel", 2), ("git", 1)])
def test_an_installed_pipetune_trains_from_any_folder(source, ranks, checkout, settings, tmp_path):
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    package = f"git+file://{checkout}"
    if source == "wheel":
        Command(*pip, "wheel", *offline, "--wheel-dir", tmp_path, checkout).ends_with(0)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    Command(*pip, "install", *offline, "--target", site, package).ends_with(0)
    assert {path.name for path in (site / "pipetune").glob("*.*")} == {"__init__.py", "trainer_pipe.py", "py.typed"}
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "pipetune"}

    # The user's own modules are found, and hide none of ours or Python's.
    folder = tmp_path / "my folder"
    (folder / "pipetune").mkdir(parents=True)
    for name in ("pipetune/__init__.py", "queue.py"):
        (folder / name).write_text("raise ImportError('not this one')")
    (folder / "mine.py").write_text(
        "import pipetune\nclass Origin:\n    def on_step(self, event): open('origin', 'w').write(pipetune.__file__)"
    )
    arguments = overrides(
        settings | {"output_dir": "run", "num_stages": ranks, "callbacks": "[{_target_:mine.Origin}]"}
    )
    output = Command(site / "bin" / "pipetune", "train", *arguments, cwd=folder, env={"PYTHONPATH": site}).ends_with(0)
    assert (folder / "origin").read_text() == str(site / "pipetune" / "__init__.py")
    assert output.startswith("44 examples") and f"\n{ranks} stage" in output and "WARNING" not in output
    assert_same_update(folder / "run" / "final", train_plainly(settings))
    assert load_config(file=str(folder / "run" / "training_config.yaml")) == load_config(arguments)


@pytest.mark.slow
def test_a_fault_is_retried_and_a_mistake_is_not(tmp_path):
    job = supervise(tmp_path, "die-early die refuse", "--max-restarts", 5, "resume=null")
    output = job.ends_with(2, "Restart 2 of 5", "error: a mistake")
    assert output.count("was killed by SIGKILL") == 2 and "Restart 3" not in output
    # resume=null holds until a start has got as far as training; after that it would throw work away.
    assert [start["config"]["resume"] for start in idle.starts(tmp_path)] == [None, None, "auto"]
    assert idle.survivors(tmp_path) == []


@pytest.mark.slow
def test_restarts_run_out(tmp_path):
    output = supervise(tmp_path, "die die", "--max-restarts", 1, "--nproc", 2).ends_with(1)
    assert output.count("error: rank 1 on") == 2 and output.count("Restart") == 1
    assert idle.survivors(tmp_path) == []


def test_a_second_ctrl_c_ends_every_process(tmp_path):
    with supervise(tmp_path, "hang") as job:
        job.wait_for_text("ready")
        job.signal(signal.SIGINT)
        job.wait_for_text("Asked to stop by Ctrl-C")
        time.sleep(Interrupts.ECHO_SECONDS)
        job.signal(signal.SIGINT)
        job.ends_with(130, "second Ctrl-C")
    wait_for(lambda: not idle.survivors(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["supervisor", "agent"])
def test_no_process_outlives_a_killed_supervisor_or_agent(tmp_path, victim):
    with supervise(tmp_path, "hang") as job:
        job.wait_for_text("ready")
        assert len(idle.survivors(tmp_path)) == 3
        os.kill(job.process.pid if victim == "supervisor" else idle.starts(tmp_path)[0]["pids"][1], signal.SIGKILL)
        job.ends_with(-signal.SIGKILL if victim == "supervisor" else 1)
    wait_for(lambda: not idle.survivors(tmp_path))


def test_a_rank_that_cannot_start_shows_why(tmp_path):
    script = (
        "from pipetune.general_util.config.loading import config_from; from pipetune.launch.supervisor.job import *; "
        "raise SystemExit(launch(config_from(), LaunchOptions(nproc=2), 'no_such_module'))"
    )
    Command(sys.executable, "-c", script).ends_with(1, "exited with status 1", "No module named no_such_module")


@pytest.mark.slow
def test_ranks_see_a_terminal_and_closing_it_asks_for_a_stop(tmp_path):
    command = [sys.executable, "-m", "support.idle", "supervise", f"output_dir={tmp_path}", "exp_name=wait"]
    near, far = pty.openpty()
    with subprocess.Popen(command, stdout=far, stderr=far, env=os.environ | {"PYTHONPATH": str(TESTS)}) as process:
        try:
            os.close(far)
            shown = b""
            while b"ready" not in shown:
                shown += os.read(near, 1000)
            os.close(near)
            process.send_signal(signal.SIGTERM if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else signal.SIGHUP)
            assert process.wait(300) == 75
        finally:
            process.kill()
    assert idle.starts(tmp_path)[0]["terminal"]
    assert idle.survivors(tmp_path) == []
