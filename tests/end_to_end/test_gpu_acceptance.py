"""The one command for a real GPU, rehearsed on the CPU."""

import json
import sys

import pytest

from support.commands import REPOSITORY, Command

SCRIPT = REPOSITORY / "benchmarks/gpu_acceptance.py"


def results_in(folder):
    return {row["name"]: row for row in map(json.loads, (folder / "results.jsonl").read_text().splitlines())}


@pytest.mark.slow
def test_the_rehearsal_tests_times_and_reports(tmp_path):
    env = {"TORCHDYNAMO_DISABLE": 1}  # compiling takes over a minute, and the parity tests do it
    output = Command(sys.executable, SCRIPT, "--rehearse", "--output", tmp_path, "--seconds", 900, env=env).ends_with(0)
    results, report = results_in(tmp_path), (tmp_path / "report.md").read_text()
    assert report in output and "A rehearsal, with no GPU. Tests on the simulated one: 6 passed" in report
    assert results["pipetune, liger=true"]["text"] == "not run: needs a GPU"
    for name in ("pipetune, defaults", "pipetune, compile=true"):
        assert results[name]["loss"] == pytest.approx(results["TRL, batch 4"]["loss"], rel=1e-5)
        row = next(line for line in report.splitlines() if line.startswith(f"| {name} |"))
        assert f"| {results['plan']['seconds'] / results[name]['seconds'] - 1:+.0%} |" in row


def test_it_ends_in_time_and_says_what_did_not_run(tmp_path):
    Command(sys.executable, SCRIPT, "--rehearse", "--output", tmp_path, "--seconds", 2).ends_with(1, "the time ran out")
    assert results_in(tmp_path)["pipetune, defaults"]["text"] == "not run: the time ran out"
