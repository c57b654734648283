"""The one command for a real GPU, rehearsed on the CPU."""

import json
import shlex
import sys

import pytest

from support.commands import REPOSITORY, Command

SCRIPT = REPOSITORY / "benchmarks/gpu_acceptance.py"
# Unsloth needs a GPU. This has the two functions that the benchmark calls, with their keywords in 2026.10.
UNSLOTH = """
import peft, torch, transformers

class FastLanguageModel:
    def from_pretrained(path, max_seq_length, load_in_4bit, use_gradient_checkpointing):
        return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), None

    def get_peft_model(model, r, lora_alpha, use_gradient_checkpointing):
        return peft.get_peft_model(model, peft.LoraConfig(r=r, lora_alpha=lora_alpha, target_modules="all-linear"))
"""


def results_in(folder):
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return {(row["work"], row["name"]): row for row in rows}


@pytest.mark.slow
def test_the_rehearsal_tests_times_and_reports(tmp_path):
    (tmp_path / "unsloth.py").write_text(UNSLOTH)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec env {shlex.join([f"PYTHONPATH={tmp_path}", sys.executable])} "$@"\n'
    )
    python.chmod(0o755)
    options = ["--rehearse", "--output", tmp_path, "--unsloth", python, "--works", "tests", "lora", "shared"]
    output = Command(sys.executable, SCRIPT, *options).ends_with(0)
    results, report = results_in(tmp_path), (tmp_path / "report.md").read_text()
    assert report in output and "Tests on the simulated GPU: 1 passed" in report
    for work, peer, target in [
        ("lora", "Unsloth", "1.1x"),
        ("lora", "TRL, batch 1", "-"),
        ("shared", "TRL, batch 4", "4x"),
    ]:
        ours, theirs = results[work, "pipetune"], results[work, peer]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
        assert f"| {peer} | {theirs['speed']:,.0f} | {theirs['seconds'] / ours['seconds']:.2f}x | {target} |" in report
        assert f"plan's error: {results[work, 'plan']['seconds'] / ours['seconds'] - 1:+.0%} in time" in report
    assert "Shared prefixes are computed once" in (tmp_path / "shared-pipetune.log").read_text()


def test_it_ends_in_time_and_says_what_did_not_run(tmp_path):
    Command(sys.executable, SCRIPT, "--rehearse", "--output", tmp_path, "--seconds", 2).ends_with(1, "the time ran out")
    assert results_in(tmp_path)["long", "inputs"]["text"] == "not run: the time ran out"
