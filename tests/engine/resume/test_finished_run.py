"""A run with no step left never passes off its old result for one that other settings ask for."""

import math

import pytest
import torch

from pipetune.engine.resume.continuation import LEARNING
from pipetune.general_util.config.overrides import all_keys
from support.plugins import hook
from support.preferences import dpo_settings
from support.ranks import run, train
from support.reference import stored_tensors


@pytest.fixture(scope="module")
def finished(tied, token_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    settings = dict(model_name_or_path=tied, train_file=token_file, output_dir=folder / "run", max_steps=2)
    settings |= dict(cache_dir=folder / "cache", max_seq_length=32, global_batch_size=4)
    train(1, **settings)
    return settings


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(learning_rate=0.1), "learning_rate was 2e-05, and is 0.1"),
        (dict(global_batch_size=8), "the batch was 4 rows, and is 8"),
        (dict(pp_loss_fn=hook("plain_loss")), "pp_loss_fn was null"),
        (dict(on_data_change="continue", seed=1), "the data differs: seed was 42, and is 1"),
        (dict(max_steps=1), "max_steps=1 ends at step 1, but the run has reached step 2"),
    ],
)
def test_other_settings_are_refused_with_the_remedy(changes, words, finished):
    run(1, **finished | changes).refused(words, "a new output_dir")


def test_another_layout_or_way_of_watching_is_the_same_run(finished):
    changes = dict(schedule="zero_bubble", per_gpu_train_batch_size=2, precision="fp32", logging_steps=5, save_steps=1)
    train(2, **finished | changes).ended_with(0, "This run has finished, at step 2")


def test_the_settings_that_decide_what_is_learnt_exist():
    assert set(LEARNING) <= set(all_keys())


@pytest.mark.quick_cases("0")
@pytest.mark.parametrize("rank", [0, 2])
def test_dpo_after_sft_in_one_run_takes_the_weights_that_it_starts_from_as_its_reference(rank, settings, tmp_path):
    settings |= dict(lora=dict(rank=rank), max_steps=2)
    first = train(1, **settings).output_dir
    dpo = dpo_settings(settings["model_name_or_path"], tmp_path) | dict(lora=dict(rank=rank), max_steps=2)
    apart = train(1, **dpo | dict(model_name_or_path=first / "checkpoint-2", output_dir=tmp_path / "apart"))

    dpo |= dict(on_data_change="continue", max_steps=4)
    # The set for evaluation comes later, so the reference is needed again.
    run(2, callbacks=[hook("StopAfter", step=3)], **dpo | dict(eval_file=None)).ended_with(75)
    result = train(1, **dpo)
    assert result.metrics[2]["loss"] == pytest.approx(math.log(2))
    assert result.metrics[-1]["eval_loss"] == pytest.approx(apart.metrics[-1]["eval_loss"], rel=1e-5)
    torch.testing.assert_close(*(stored_tensors(each.output_dir / "final") for each in (result, apart)))
