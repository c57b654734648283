"""What a resume makes of changed settings, data and folders."""

import json

import pytest
import torch

from pipetune.checkpoint.conversion import convert
from pipetune.engine.resume.settings_record import describe_changes, record_settings, saved_settings
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.arch.hf_config import parse_config
from support import tiny
from support.adapters import save_adapter, with_adapter
from support.plugins import hook
from support.preferences import dpo_settings
from support.ranks import run, train
from support.reference import assert_same_update, steps_of, stored_tensors, train_plainly

ADAM = dict(optimizer="adamw", learning_rate=0.02, adam_epsilon=1e-2, global_batch_size=4)


def state_of(checkpoint):
    return json.loads((checkpoint / "state.json").read_text())


@pytest.mark.slow
def test_adams_count_holds_where_rank_0_trains_nothing(settings, tied, tmp_path):
    adapter = save_adapter(tied, tmp_path / "adapter")
    settings |= ADAM | dict(model_name_or_path=adapter, schedule="zero_bubble", partition=[1, 3, 3, 1])
    reference = train_plainly(settings | dict(model_name_or_path=tied, max_steps=4), model=with_adapter(tied, adapter))
    folder = train(2, max_steps=2, **settings).output_dir
    assert state_of(folder / "checkpoint-2")["optimizer"]["updates"] == 2
    train(2, max_steps=4, **settings)
    assert_same_update(folder / "final", reference, load=lambda final: with_adapter(tied, final))


def test_a_resume_without_save_best_keeps_the_best(settings, token_file):
    settings |= dict(global_batch_size=2, save_total_limit=1, save_steps=1)
    train(1, max_steps=1, eval_file=token_file, save_best=True, **settings)
    folder = train(1, max_steps=3, **settings).output_dir
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]


def test_changed_settings_are_named_and_a_run_can_end_where_it_is_but_not_before(settings):
    settings |= dict(global_batch_size=2)
    run(1, max_steps=5, callbacks=[hook("StopAfter", step=3)], **settings).ended_with(75)
    run(1, max_steps=2, **settings).refused("max_steps=2 ends at step 2, but the run has reached step 3", "max_steps=3")
    ended = train(1, max_steps=3, **settings).ended_with(0, "max_steps was 5, and is 3", "Done")
    assert "seed" not in ended.output
    run(1, num_train_epochs=0.1, **settings).refused("num_train_epochs=0.1 ends at step 1")


def test_a_checkpoint_with_no_record_is_held_against_the_runs_last_settings(tmp_path):
    (tmp_path / "training_config.yaml").write_text("seed: 7\n")
    assert describe_changes(saved_settings({}, tmp_path), config_from())[1:] == ["  seed was 7, and is 42"]
    assert describe_changes(saved_settings({}, None), config_from()) == []


def test_the_record_of_settings_holds_no_secret():
    secrets = dict(callbacks=[hook("Record", key="hunter2")], train_file="https://me:hunter2@host/rows.json")
    record = record_settings(config_from(**secrets, eval_file={"maths": hook("rows", key="hunter2")}))
    assert "hunter2" not in json.dumps(record) and "support.plugins.Record" in record["callbacks"]
    assert record["callbacks"] != record_settings(config_from(callbacks=[hook("Record", key="other")]))["callbacks"]
    assert (record["lora.rank"], record["schedule"]) == ("0", "auto")


def test_on_data_change_continue_keeps_weights_optimiser_and_step(settings, tmp_path):
    settings |= ADAM
    other = settings | dict(train_file=tiny.write_jsonl(tmp_path / "other.jsonl", tiny.token_examples(24, seed=5)))
    steps = list(steps_of(config_from(**settings, max_steps=2), tiny.VOCAB_SIZE))
    steps += steps_of(config_from(**other), tiny.VOCAB_SIZE)
    run(1, callbacks=[hook("StopAfter", step=2)], **settings).ended_with(75)
    run(1, **other).refused("other data", "on_data_change=continue")
    other["on_data_change"] = "continue"
    run(2, callbacks=[hook("StopAfter", step=3)], **other).ended_with(75, "starts at the new data's first epoch")
    result = train(1, **other)
    assert "The data differs" not in result.output and len(result.metrics) == len(steps) > 3
    assert_same_update(result.output_dir / "final", train_plainly(settings, steps=steps))


def test_the_end_token_of_the_earlier_data_stays(settings, tmp_path):
    chats, texts = [{"prompt": "a", "completion": "b"}] * 2, [{"text": "some words"}] * 2
    train(1, **settings | dict(train_file=tiny.write_jsonl(tmp_path / "chats.jsonl", chats)))
    settings |= dict(train_file=tiny.write_jsonl(tmp_path / "texts.jsonl", texts), on_data_change="continue")
    final, end = train(1, **settings).output_dir / "final", tiny.SPECIAL_TOKENS.index("<|end|>")
    assert end in json.loads((final / "generation_config.json").read_text())["eos_token_id"]
    assert json.loads((final / "config.json").read_text())["eos_token_id"] == end


def test_a_run_goes_on_from_shards_of_its_model_that_have_its_new_tokens(settings, tmp_path):
    settings |= dict(extended_vocab=["<a>", "<b>"], global_batch_size=2)
    train(1, max_steps=1, **settings)
    convert(str(settings["model_name_or_path"]), str(tmp_path / "shards"), extended_vocab=["<a>", "<b>"])
    train(1, max_steps=2, **settings | dict(model_name_or_path=tmp_path / "shards")).ended_with(0, "Resuming from")


def test_a_run_under_way_on_its_own_checkpoint_is_only_warned(settings, tmp_path):
    settings |= dict(global_batch_size=2, learning_rate=0.0)  # so that the checkpoint is the model it started from
    folder = train(1, max_steps=1, **settings).output_dir
    result = train(1, max_steps=2, **settings | dict(model_name_or_path=folder / "checkpoint-1"))
    result.ended_with(0, "warning: model_name_or_path", "own checkpoint-1", "Done")


def test_another_reference_is_scored_anew(tied, tmp_path):
    settings = dpo_settings(tied, tmp_path) | dict(eval_file=None, learning_rate=0.0, on_data_change="continue")
    folder = train(1, **settings | dict(max_steps=1)).output_dir
    other = tiny.save_model(tmp_path / "other", seed=1, tie_word_embeddings=True)
    train(1, **settings | dict(max_steps=2, dpo=dict(reference=other)))
    first, second = (stored_tensors(folder / f"checkpoint-{step}", "reference.*") for step in (1, 2))
    assert first.keys() == second.keys() and not torch.allclose(*first.values(), *second.values())


def test_a_run_does_not_move_what_it_depends_on(settings, tmp_path):
    settings |= dict(max_steps=1, global_batch_size=2)
    folder = train(1, **settings).output_dir
    (link := tmp_path / "link").symlink_to(folder / "final")
    settings["resume"] = None
    run(1, **settings | dict(model_name_or_path=link, lora=dict(rank=2))).refused(
        "base model", "own final", "output_dir"
    )
    run(1, **settings | dict(model_name_or_path=folder / "checkpoint-1")).refused("own checkpoint-1")
    assert not (folder / "superseded").exists()
    train(1, **settings | dict(model_name_or_path=folder / "final"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(global_batch_size=4194304), "set global_batch_size=2048"),
        (dict(gradient_accumulation_steps=1024, per_gpu_train_batch_size=4096), "counts rows"),
        (dict(lora=dict(rank=10**6)), "lora.rank=1000000 is more than"),
    ],
)
def test_absurd_sizes_are_refused_with_the_settings(settings, words):
    with pytest.raises(UserError, match=words):
        config_from(**settings)


def test_an_absurd_number_of_layers_is_refused_before_a_config_is_built():
    with pytest.raises(UserError, match="num_hidden_layers=1000000000, which is more than"):
        parse_config({"model_type": "qwen2", "num_hidden_layers": 10**9}, "config.json")
