"""IPO, SimPO and ORPO against TRL's DPOTrainer, CPOTrainer and ORPOTrainer on the same pairs."""

import json
import math

import pytest
import torch

from pipetune.engine.objectives.dpo.loss import REPLY_LENGTHS, SEQUENCE_IDS
from pipetune.engine.objectives.dpo.orpo import TOKEN_WEIGHT, OrpoLoss
from pipetune.engine.parallel.workload import Workload
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.ops import loss as chunked_head
from support import tiny
from support.commands import BIN, Command
from support.preferences import BETA, TEMPLATE, assert_like_trl, dpo_settings, pairs, plain_loss, train_with_trl
from support.ranks import run, train
from support.reference import assert_same_update, load_model, train_plainly
from support.rows import open_rows

LOSSES = {"ipo": {}, "simpo": dict(gamma=0.8), "orpo": {}}


def take_few_logits_at_once():
    chunked_head.LOGITS_PER_CHUNK["cpu"] = 5 * tiny.VOCAB_SIZE


def settings_for(loss, model, folder):
    return dpo_settings(model, folder) | dict(dpo=dict(loss=loss, beta=BETA, **LOSSES[loss]))


@pytest.mark.parametrize("loss", LOSSES)
def test_three_stages_train_as_trl_does(loss, tied, tmp_path):
    settings = settings_for(loss, tied, tmp_path)
    result = train(3, prepare=take_few_logits_at_once, schedule="1f1b", **settings)
    assert_like_trl(result, train_with_trl(load_model(tied), load_model(tied), settings))
    has_reference = (result.output_dir / "checkpoint-3/reference.safetensors").exists()
    assert has_reference == ("Scoring" in result.output) == (loss == "ipo")


@pytest.mark.slow
def test_orpo_takes_its_mean_over_each_steps_own_tokens_on_all_replicas(tied, tmp_path):
    settings = settings_for("orpo", tied, tmp_path) | dict(global_batch_size=5, packing=False, shuffle=False)
    rows, loss = pairs(13), plain_loss(settings["dpo"], None, tiny.byte_tokenizer(TEMPLATE))
    reference = train_plainly(settings, loss=loss, steps=[rows[:5], rows[5:10], rows[10:]])
    result = train(
        4,
        num_stages=2,
        schedule="zero_bubble",
        per_gpu_train_batch_size=2,
        **settings | dict(eval_file=settings["train_file"]),
    )
    expected = [row["loss"] for row in reference.metrics]
    assert [row["loss"] for row in result.metrics[:3]] == pytest.approx(expected, rel=1e-5)
    assert_same_update(result.output_dir / "final", reference, 1e-4)
    whole_set = loss(load_model(result.output_dir / "final"), rows).item()
    assert result.metrics[-1]["eval_loss"] == pytest.approx(whole_set, rel=1e-5)

    command = [BIN / "pipetune", "eval", "--jsonl", "--config", result.output_dir / "training_config.yaml"]
    output = Command(*command, f"model_name_or_path={result.output_dir}", "num_stages=1").ends_with(0)
    last = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
    assert {key: last[key] for key in result.metrics[-1]} == pytest.approx(result.metrics[-1], abs=1e-5)


@pytest.mark.slow
def test_another_loss_is_a_change_of_the_data(tied, tmp_path):
    settings = settings_for("simpo", tied, tmp_path) | dict(save_best=True)
    train(1, **settings | dict(max_steps=1))
    settings["dpo"] = dict(beta=BETA)
    run(1, **settings).refused("Cannot resume", "dpo.loss was simpo, and is sigmoid", "on_data_change=continue")
    result = train(1, on_data_change="continue", **settings)
    assert "Scoring 13 pairs" in result.output and "The next evaluation takes its place" in result.output
    settings |= dict(dpo=dict(beta=BETA, loss="ipo"), max_steps=4)
    run(1, **settings).refused("dpo.loss was sigmoid, and is ipo")


def test_a_certain_reply_leaves_orpos_gradient_finite():
    extras = {REPLY_LENGTHS: torch.tensor([1, 1]), SEQUENCE_IDS: torch.tensor([0, 1]), TOKEN_WEIGHT: torch.ones(1)}
    targets = chunked_head.Targets(torch.arange(2), torch.arange(2), extras)
    sums, weights = OrpoLoss(BETA).sums_and_weights(torch.zeros(1, 2, dtype=torch.float64), targets)
    assert sums[0] == pytest.approx(BETA * math.log(2)) and weights.isfinite().all()


def test_the_planner_counts_the_prompt_that_orpo_learns(tmp_path):
    dataset = open_rows(tmp_path, pairs(7), objective="dpo")
    sides = [dataset.sequences(index) for index in range(7)]
    scored = sum(len(chosen["labels"]) + sum(label >= 0 for label in rejected["labels"]) for chosen, rejected in sides)
    share = config_from(objective="dpo", dpo=dict(loss="orpo")).objective_rules.scored_prompts
    assert Workload.of(dataset.summary, 200, share).supervised * dataset.summary.rows == pytest.approx(scored)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(dpo=dict(loss="simpo", reference="x")), "no reference model: remove dpo.reference"),
        (dict(dpo=dict(loss="orpo", gamma=1.0)), "dpo.gamma needs dpo.loss=simpo"),
        (dict(dpo=dict(loss="ipo"), objective="sft"), "dpo.loss needs objective=dpo"),
        (dict(eval_file="x", save_best=True, best_metric="eval_nll_loss"), "is not measured"),
    ],
)
def test_a_setting_that_the_loss_would_ignore_is_refused(changes, words):
    with pytest.raises(UserError, match=words):
        config_from(**dict(objective="dpo") | changes)
