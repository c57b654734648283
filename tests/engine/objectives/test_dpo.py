"""DPO against TRL's DPOTrainer on the same pairs, and its rows."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import settings as property_settings
from hypothesis import strategies as st

from pipetune.commands import main as cli
from pipetune.data.batches.loader import Position, Share, StepLoader
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.ops import loss
from support import tiny
from support.adapters import save_adapter, with_adapter
from support.commands import BIN, Command
from support.plugins import hook
from support.preferences import BETA, assert_like_trl, dpo_settings, pairs, train_with_trl
from support.ranks import run, train
from support.reference import load_model, stored_tensors
from support.rows import chat, open_rows


def take_few_logits_at_once():
    loss.LOGITS_PER_CHUNK["cpu"] = 5 * tiny.VOCAB_SIZE


@pytest.fixture(scope="module")
def by_trl(tied, tmp_path_factory):
    return train_with_trl(load_model(tied), load_model(tied), dpo_settings(tied, tmp_path_factory.mktemp("trl")))


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(3, dict(schedule="1f1b")), (4, dict(schedule="zero_bubble", num_stages=2, per_gpu_train_batch_size=2))],
)
def test_all_parameters(ranks, changes, by_trl, tied, tmp_path):
    result = train(ranks, prepare=take_few_logits_at_once, **dpo_settings(tied, tmp_path) | changes)
    assert_like_trl(result, by_trl)
    assert result.metrics[0]["loss"] == pytest.approx(math.log(2)) and result.metrics[2]["loss"] < 0.68


@pytest.mark.slow
def test_bf16(by_trl, tied, tmp_path):
    result = train(
        2, precision="bf16", activation_checkpointing=True, **dpo_settings(tied, tmp_path) | dict(max_steps=1)
    )
    assert result.metrics[0]["loss"] == pytest.approx(math.log(2)), "the reference is rounded as the model is"
    assert result.metrics[0]["grad_norm"] == pytest.approx(float(by_trl.metrics[0]["grad_norm"]), rel=2**-5)


@pytest.mark.slow
def test_lora_on_capped_logits_with_plain_strings_and_another_reference(tmp_path):
    family = dict(model_type="gemma2", head_dim=8, final_logit_softcapping=2.0, sliding_window=4, pad_token_id=None)
    base = tiny.save_model(tmp_path / "base", **family)
    (base / "chat_template.jinja").unlink()
    adapter = save_adapter(base, tmp_path / "adapter")
    rows = [{key: messages[-1]["content"] for key, messages in row.items()} for row in pairs(13)]
    settings = dpo_settings(adapter, tmp_path, rows) | dict(
        chat_template=None, dpo=dict(beta=BETA, reference=str(base))
    )
    reference = train_with_trl(with_adapter(base, adapter), load_model(base), settings)
    assert_like_trl(train(2, **settings), reference, load=partial(with_adapter, base))


@pytest.mark.slow
def test_a_resumed_run_and_eval_use_the_original_reference(by_trl, tied, tmp_path):
    original = shutil.copytree(tied, tmp_path / "reference")
    settings = dpo_settings(tied, tmp_path) | dict(dpo=dict(beta=BETA, reference=str(original)))
    assert "Scoring 13 pairs" in run(2, callbacks=[hook("StopAfter", step=1)], **settings).ended_with(75).output
    again = train(1, **settings | dict(output_dir=tmp_path / "other", max_steps=1)).output
    assert "13 pairs is in the cache" in again and "Scoring" not in again

    shutil.rmtree(original)
    shutil.rmtree(settings["cache_dir"])
    result = train(3, **settings)
    assert "Scoring" not in result.output
    assert_like_trl(result, by_trl)
    run(1, **settings | dict(dpo=dict(beta=BETA), max_steps=9)).refused("Cannot resume", "dpo.reference was")

    command = [BIN / "pipetune", "eval", "--jsonl", "--config", result.output_dir / "training_config.yaml"]
    output = Command(*command, f"model_name_or_path={result.output_dir}", "dpo.reference=null").ends_with(0)
    last = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
    assert {key: last[key] for key in result.metrics[-1]} == pytest.approx(result.metrics[-1], abs=1e-5)
    assert cli.main(["report", str(result.output_dir)]) == 0
    assert "Reward margin in training" in (result.output_dir / "report.html").read_text()


@pytest.mark.slow
def test_a_set_that_is_added_on_a_resume_is_held_against_the_starting_model(by_trl, tied, tmp_path):
    settings = dpo_settings(tied, tmp_path)
    train(1, **settings | dict(eval_file=None, max_steps=2))
    assert_like_trl(train(1, **settings), by_trl)
    assert len(stored_tensors(settings["output_dir"] / "checkpoint-3", "reference.safetensors")) == 2


def sides_of(dataset, index=0):
    decode = tiny.byte_tokenizer().decode
    return [
        (decode(each["input_ids"]), decode([label for label in each["labels"] if label >= 0]))
        for each in dataset.sequences(index)
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("a", "b", "c"), "chosen": "d", "rejected": "ee"},
        {"prompt": chat("a", "b", "c"), "chosen": chat("", "d")[1:], "rejected": chat("", "ee")[1:]},
        {"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "ee")},
        {"prompt": "a", "chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "ee")},
        {"history": [["a", "b"]], "Question": "c", "Chosen": "d", "REJECTED": "ee"},
        {
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "gpt", "value": "b"},
                {"from": "human", "value": "c"},
            ],
            "chosen": {"from": "gpt", "value": "d"},
            "rejected": {"from": "gpt", "value": "ee"},
        },
    ],
)
def test_each_shape_is_the_two_conversations_that_it_stands_for(row, tmp_path):
    render = partial(tiny.byte_tokenizer().apply_chat_template, tokenize=False)
    expected = [(render(chat("a", "b", "c", reply)), f"{reply}<|end|>") for reply in ("d", "ee")]
    assert sides_of(open_rows(tmp_path, [row], objective="dpo")) == expected


def test_what_pipetune_data_prints_is_read_back(tied, tmp_path, capsys):
    settings = dpo_settings(tied, tmp_path)
    arguments = [f"{key}={settings[key]}" for key in ("model_name_or_path", "train_file", "cache_dir", "objective")]
    assert cli.main(["data", *arguments]) == 0
    assert "--- rejected" in capsys.readouterr().out
    assert cli.main(["data", "--jsonl", *arguments]) == 0
    back = open_rows(tmp_path, capsys.readouterr().out.encode(), objective="dpo")
    assert back.summary.fingerprint == open_rows(tmp_path, pairs(13), objective="dpo").summary.fingerprint


@pytest.mark.parametrize(
    ("row", "changes", "words"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "needs prompt, chosen and rejected"),
        ({"chosen": "a", "rejected": "b"}, {}, "need a prompt"),
        ({"chosen": chat("a", "b"), "rejected": chat("x", "b")}, {}, "the same conversation up to a reply"),
        ({"prompt": "z", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, {}, "says something else"),
        ({"prompt": "a", "chosen": "b", "rejected": {"x": 1}}, {}, "needs a role and a content"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, dict(objective="sft"), "Set objective=dpo"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, dict(too_long="error", max_seq_length=40), "together"),
    ],
)
def test_a_bad_row_is_named(row, changes, words, tmp_path):
    with pytest.raises(UserError, match=f"line 1: .*{words}"):
        open_rows(tmp_path, [row], **dict(objective="dpo") | changes)


def test_settings_that_contradict_dpo_are_refused():
    with pytest.raises(UserError, match="remove train_on=all"):
        config_from(objective="dpo", train_on="all")


def test_a_long_pair_is_cut_alike_on_both_sides_and_counted(tmp_path):
    rows = [{"prompt": "a", "chosen": "b" * first, "rejected": "c" * second} for first, second in [(50, 70), (1, 70)]]
    rows += [{"prompt": "a" * 50, "chosen": "b", "rejected": "c"}, {"prompt": "a", "chosen": "b", "rejected": "b"}]
    dataset = open_rows(tmp_path, rows, objective="dpo", max_seq_length=60)
    lengths = [[len(side["input_ids"]) for side in dataset.sequences(index)] for index in range(3)]
    assert lengths == [[30, 30], [24, 36], [24, 24]]
    assert [note.split(" (")[0].removeprefix("train_file: ")[:28] for note in dataset.summary.notes] == [
        "2 examples truncated to max_",
        "1 example dropped, with no t",
        "1 example whose chosen and r",
    ]


@property_settings(max_examples=15, deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])
@given(st.integers(1, 20), st.integers(120, 400), st.integers(1, 3), st.integers(1, 3))
def test_no_pair_is_split_lost_or_given_anothers_reference(tmp_path_factory, count, length, replicas, rows):
    dataset = open_rows(tmp_path_factory.mktemp("pairs"), pairs(count, count), objective="dpo", max_seq_length=length)
    seen = []
    for replica in range(replicas):
        loader = StepLoader(dataset, Share(count, rows, count, replica, replicas))
        loader.extras["reference"] = torch.arange(2.0 * count).view(-1, 2)
        for batch in (batch for batch in loader.step(Position()) if batch.tokens):
            sequences = [side["input_ids"] for index in batch.pairs for side in dataset.sequences(index)]
            starts = (batch.positions == 0).nonzero().flatten()[1:]
            assert [part.tolist() for part in batch.input_ids.tensor_split(starts)] == sequences
            assert batch.tokens <= rows * length and batch.extras["reference"][:, 0].tolist() == [
                2 * index for index in batch.pairs
            ]
            seen += batch.pairs
    assert sorted(seen) == list(range(dataset.summary.examples))
