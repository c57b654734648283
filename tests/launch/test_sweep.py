"""Sweeps, under the supervisor and under other launchers."""

import json
import re
import sys

import pytest

from support.commands import BIN, REPOSITORY, Command, overrides, reserved_port
from support.reference import assert_same_update, train_plainly

GATE = "callbacks=[{_target_:support.cluster.Gate,step:1}]"


def statuses(output):
    return re.findall(r"^learning_rate=(\S+) +(done|stopped|not begun|failed|refused) ", output, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["pipetune", "torchrun"])
def test_a_sweep_is_stopped_goes_on_and_ends_with_a_table(launcher, settings, tmp_path):
    words = ["-m", *overrides(settings | {"learning_rate": "0.5,0.25"})]
    ranks = 1 if launcher == "pipetune" else 2
    with reserved_port() as port:
        start = [BIN / "torchrun", f"--nproc_per_node={ranks}", f"--master_port={port}", REPOSITORY / "trainer_pipe.py"]
        start = [BIN / "pipetune", "train"] if launcher == "pipetune" else start
        with Command(*start, *words, GATE, cwd=tmp_path) as sweep:
            sweep.wait_until((tmp_path / "at-step-1").exists)
            Command(BIN / "pipetune", "stop", settings["output_dir"]).ends_with(0)
            stopped = sweep.ends_with(
                75 if launcher == "pipetune" else 1, "Stopped after step 1"
            )  # torchrun's own status
        assert statuses(stopped) == [("0.5", "stopped"), ("0.25", "not begun")]
        output = Command(*start, *words, cwd=tmp_path).ends_with(0, "checkpoint-1")
    assert statuses(output) == [("0.5", "done"), ("0.25", "done")]
    for rate in (0.5, 0.25):
        folder = settings["output_dir"] / f"learning_rate={rate}"
        assert_same_update(folder / "final", train_plainly(settings | {"learning_rate": rate}))
        loss = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
        assert re.search(rf"done +3 +{loss:.5g} +{re.escape(str(folder))}$", output, re.MULTILINE)


def test_a_job_that_is_refused_does_not_end_the_sweep(tmp_path):
    words = ["-m", f"output_dir={tmp_path}", "+exp_name=refuse,finish", "exp_notes=${exp_name}"]
    output = Command(sys.executable, "-m", "support.idle", "supervise", *words).ends_with(2, "error: a mistake")
    assert re.search("exp_name=refuse +refused .*\nexp_name=finish +done ", output)
