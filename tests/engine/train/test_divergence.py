"""A run that diverges keeps its last sound checkpoint, says so, and goes on from there at a lower rate."""

import json
import math

import pytest
import torch

from support import tiny
from support.gpus import simulated
from support.plugins import allow_fp16, hook
from support.ranks import run, train
from support.reference import assert_same_metrics, assert_same_update, stored_tensors, train_plainly

HUGE = dict(learning_rate=1e30)  # one step leaves weights that are finite, and give no finite gradient


def checkpoints(settings):
    return sorted(int(path.name.partition("-")[2]) for path in settings["output_dir"].glob("checkpoint-*"))


@pytest.fixture
def settings(settings):
    return settings | dict(
        global_batch_size=2, learning_rate=0.05, save_steps=1, save_total_limit=1, max_skipped_steps=3
    )


@pytest.mark.quick_cases("background")
@pytest.mark.parametrize("way", ["background", "blocking", "mirrored"])
def test_the_last_sound_checkpoint_survives_and_a_lower_rate_goes_on_from_it(way, settings, request):
    if way == "mirrored":
        settings["aws_output_bucket"] = request.getfixturevalue("s3").address + "/run"
    settings |= dict(save_blocking=way == "blocking")
    train(1, max_steps=2, **settings)
    assert checkpoints(settings) == [2]
    run(2, max_steps=9, **settings | HUGE).refused("3 steps in a row", "diverged at step 3", "/checkpoint-2, the last")
    assert checkpoints(settings) == [2, 5]
    if way == "mirrored":
        settings["output_dir"] = settings["output_dir"].with_name("new host")
    result = train(1, max_steps=4, **settings).ended_with(0, "checkpoint-2")
    reference = train_plainly(settings | dict(max_steps=4))
    assert_same_metrics(result.metrics, reference)
    assert_same_update(result.output_dir / "final", reference)
    assert 2 not in checkpoints(settings), "the limit should hold again"


@pytest.mark.slow
def test_it_survives_a_stop_among_the_skipped_steps_too(settings):
    train(1, max_steps=1, **settings)
    run(1, max_steps=9, callbacks=[hook("StopAfter", step=3)], **settings | HUGE).ended_with(75)
    run(1, max_steps=9, **settings).refused("/checkpoint-1, the last")
    assert_same_update(
        train(1, max_steps=3, **settings).output_dir / "final", train_plainly(settings | dict(max_steps=3))
    )


@pytest.mark.quick_cases("last step")
@pytest.mark.parametrize(
    ("last_step", "changes"),
    [(2, {}), (3, dict(precision="bf16", num_stages=1)), (2, dict(offload_optimizer=True, schedule="zero_bubble"))],
    ids=["in the last step", "one before it", "offload"],
)
def test_a_run_that_diverges_at_its_end_is_not_done(last_step, changes, settings):
    settings |= changes
    run(1, max_steps=9, callbacks=[hook("StopAfter", step=1)], **settings).ended_with(75)
    result = run(2, max_steps=last_step, **settings | HUGE).refused("final/ is not written", "/checkpoint-1, the last")
    assert "Done" not in result.output and not (result.output_dir / "final").exists()


@pytest.mark.slow
def test_with_no_sound_checkpoint_the_run_starts_over(settings):
    run(1, max_steps=2, **settings | HUGE).refused("diverged at step 1", "starts over")
    assert_same_update(
        train(1, max_steps=2, **settings).output_dir / "final", train_plainly(settings | dict(max_steps=2))
    )


@pytest.mark.slow
def test_a_run_from_another_runs_checkpoint_goes_back_to_that(settings, tmp_path):
    start = train(1, max_steps=1, **settings | dict(output_dir=tmp_path / "other")).output_dir / "checkpoint-1"
    run(1, max_steps=3, resume=start, **settings | HUGE).refused(
        f"With resume=auto, the command then goes on from {start}"
    )
    assert [row["step"] for row in train(1, max_steps=3, **settings).metrics] == [2, 3]


def test_a_run_in_which_no_step_was_applied_does_not_blame_the_rate(settings):
    settings |= dict(max_steps=2, precision="fp16", ds_cfg={"fp16": {"initial_scale_power": 40}})
    run(1, prepare=allow_fp16, **settings).refused("Every step had a non-finite gradient", "is not the cause")


def test_a_skipped_last_step_is_no_divergence(settings):
    result = train(1, max_steps=2, callbacks=[hook("Poison", steps=[2], rank=0)], **settings | dict(optimizer="adamw"))
    assert "Done" in result.output and "warning" not in result.output and checkpoints(settings) == [2]
    state = json.loads((result.output_dir / "checkpoint-2/state.json").read_text())
    assert state["optimizer"]["updates"] == state["step"] - state["skipped_steps"] == 1


def test_a_loss_that_blows_up_with_finite_gradients_is_a_divergence_too(settings):
    settings["optimizer"] = "adamw"
    final = stored_tensors(train(1, max_steps=2, **settings).output_dir / "final")
    result = run(1, max_steps=5, **settings | dict(learning_rate=10.0))
    result.refused("the loss has blown up at step 4", "where the run began at 5.", "/checkpoint-2, the last")
    assert not any(row.get("skipped") for row in result.metrics) and checkpoints(settings) == [2, 5]
    torch.testing.assert_close(stored_tensors(result.output_dir / "final"), final, rtol=0, atol=0)


def test_a_loss_that_was_high_from_the_start_is_not(settings, tmp_path):
    settings["model_name_or_path"] = tiny.save_model(tmp_path / "model", initializer_range=1.0)
    assert train(1, max_steps=2, **settings).metrics[-1]["loss"] > 2 * math.log(tiny.VOCAB_SIZE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (dict(precision="fp16", ds_cfg={"fp16": {"initial_scale_power": 40}}), "The weights are sound"),
        (dict(pp_loss_fn=hook("infinite_loss")), "there is no earlier one"),
    ],
    ids=["loss scale", "hook"],
)
def test_another_cause_does_not_cost_the_only_checkpoint(cause, words, settings):
    settings |= dict(save_steps=0)
    train(1, max_steps=2, **settings)
    run(1, max_steps=9, prepare=allow_fp16, **settings | cause).refused("3 steps in a row", words)
    train(1, max_steps=3, **settings).ended_with(0, "Resuming from", "checkpoint-2")


@pytest.mark.simulated_gpu
def test_on_the_simulated_gpu(settings):
    simulated().run(2, max_steps=1, **settings | HUGE).refused("final/ is not written")
