"""The bytes that the planner expects along each axis, against those that real ranks send."""

import json
from collections import Counter

import pytest

import pipetune
from support import tiny
from support.commands import REPOSITORY
from support.ranks import train

TENSOR = dict(tensor_parallel=2)


@pytest.mark.quick_cases("tensor stages")
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(TENSOR | dict(num_stages=2), id="tensor stages"),
        pytest.param(TENSOR | dict(context_parallel=2, activation_checkpointing=True), id="both recomputed"),
        pytest.param(TENSOR | dict(lora=dict(rank=4)), id="tensor replicas lora"),
        pytest.param(dict(num_stages=2, context_parallel=2, schedule="zero_bubble"), id="context stages"),
        pytest.param(dict(zero_stage=2), id="zero 2"),
        pytest.param(dict(zero_stage=3), id="zero 3"),
        pytest.param(dict(zero_stage=3, untied=True), id="zero 3 untied"),
    ],
)
def test_the_plan_has_the_bytes_that_a_step_sends(layout, settings, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    rows = [{"input_ids": list(range(row, row + 32))} for row in range(8)]
    settings |= dict(train_file=tiny.write_jsonl(tmp_path / "full.jsonl", rows), max_steps=2, precision="bf16")
    settings |= dict(num_stages=1, schedule="1f1b", learning_rate=0.01) | layout
    if settings.pop("untied", False):
        settings["model_name_or_path"] = tiny.save_model(tmp_path / "model", intermediate_size=112, vocab_size=500)
    train(4, callbacks=[{"_target_": "counters.SentBytes", "stem": str(tmp_path / "sent-")}], **settings)
    sent = sum((Counter(json.loads(file.read_text())) for file in tmp_path.glob("sent-*")), Counter())
    planned = {
        axis: size * 2**30 for axis, size in pipetune.plan(gpu="H100", count=4, **settings).best.sent_gib.items()
    }
    assert {axis: sent[axis] for axis in planned} == pytest.approx(planned, rel=0.03)
