"""The examples in examples/hooks.py, and what happens when a hook is wrong."""

import functools
import json
import os

import pytest
import torch

from pipetune.general_util.errors import UserError
from pipetune.general_util.hooks import load_hook
from support import tiny
from support.commands import REPOSITORY
from support.plugins import hook, recorded
from support.ranks import run, train
from support.reference import assert_same_metrics, assert_same_update, load_model, mean_loss, train_plainly

in_the_checkout = functools.partial(os.chdir, REPOSITORY)


def example(name, **arguments):
    return {"_target_": f"examples.hooks.{name}", **arguments}


def here(name):
    return {"_target_": f"test_hooks.{name}"}


def test_layers_loss_and_collator(settings, untied):
    settings |= dict(
        model_name_or_path=untied,
        get_layers=example("freeze_bottom", blocks=2),
        pp_loss_fn=example("smoothed_loss", smoothing=0.2),
        collator=example("train_on_prompts"),
        schedule="1f1b",
    )

    def loss(model, examples):
        return mean_loss(model, [row | {"labels": row["input_ids"]} for row in examples], label_smoothing=0.2)

    result = train(2, prepare=in_the_checkout, **settings)
    reference = train_plainly(settings, frozen=["embed", "layers.0.", "layers.1."], loss=loss)
    assert_same_metrics(result.metrics, reference)
    assert_same_update(settings["output_dir"] / "final", reference)


def test_own_reader(settings, tmp_path):
    (tmp_path / "pairs.tsv").write_text("ab\tc\nd\tef\n")
    settings |= dict(train_file=tmp_path / "pairs.tsv", read_tensor_train=example("read_pairs"))
    [row] = train(1, prepare=in_the_checkout, **settings).metrics
    a, b, c, d, e, f = tiny.byte_tokenizer().encode("abcdef", add_special_tokens=False)
    examples = [
        {"input_ids": [a, b, c, 1], "labels": [-100, -100, c, 1]},
        {"input_ids": [d, e, f, 1], "labels": [-100, e, f, 1]},
    ]
    assert row["loss"] == pytest.approx(mean_loss(load_model(settings["model_name_or_path"]), examples).item())


def test_rows_from_code_and_a_callback_whose_state_survives_a_resume(settings, token_file, tmp_path):
    notes = tmp_path / "notes.txt"
    settings |= dict(train_file=example("sums", count=30), max_seq_length=64, eval_file=token_file, schedule="1f1b")
    settings["callbacks"] = [example("CountTokens", file=notes)]
    assert "30 examples" in train(2, prepare=in_the_checkout, max_steps=1, **settings).output
    first, first_test, second, second_test = train(1, prepare=in_the_checkout, max_steps=2, **settings).metrics
    assert notes.read_text().splitlines() == [
        f"{first['tokens']} tokens: {first_test['eval_loss']:.3f}",
        "saved checkpoint-1",
        f"{first['tokens'] + second['tokens']} tokens: {second_test['eval_loss']:.3f}",
        "saved checkpoint-2",
    ]


def test_callbacks_run_on_every_rank_with_the_same_figures(settings, token_file, tmp_path):
    settings |= dict(eval_file=token_file, eval_steps=2, save_steps=2, callbacks=[hook("Record", folder=tmp_path)])
    metrics = train(3, **settings).metrics
    for rank in range(3):
        events = recorded(tmp_path, rank)
        reported = [event["metrics"] for event in events if event["kind"] != "save"]
        for key in ("step", "loss", "grad_norm", "tokens", "eval_loss"):
            assert [row.get(key) for row in reported] == [row.get(key) for row in metrics]
        saves = [(event["step"], event["complete"]) for event in events if event["kind"] == "save"]
        assert saves == [(2, True), (3, True)]


def test_on_save_gets_each_checkpoint_before_it_is_pruned(settings, tmp_path):
    train(2, save_steps=1, save_total_limit=1, callbacks=[hook("Record", folder=tmp_path)], **settings)
    saves = [(event["step"], event["complete"]) for event in recorded(tmp_path) if event["kind"] == "save"]
    assert saves == [(1, True), (2, True), (3, True)]


class Halve(torch.nn.Module):
    def forward(self, inputs):
        return inputs[0] / 2, inputs[1]


def halve_embeddings(layers):
    return [layers[0], Halve(), *layers[1:]]


def test_an_added_layer(settings):
    def loss(model, examples):
        with model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output / 2):
            return mean_loss(model, examples)

    settings |= dict(get_layers=here("halve_embeddings"), partition=[1, 3, 3, 1])
    train(2, **settings)
    assert_same_update(settings["output_dir"] / "final", train_plainly(settings, loss=loss))


def drop_a_layer(layers):
    return layers[1:]


def add_parameters(layers):
    return [*layers[:2], torch.nn.Linear(2, 2), *layers[2:]]


def mean_of_losses(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels)


def differs_by_rank(examples):
    return examples if os.environ["RANK"] == "0" else examples * 0


class Misspelt:
    def on_steps(self, event):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(get_layers=here("drop_a_layer")), "each of the 8 layers"),
        (dict(get_layers=here("add_parameters")), "get_layers added"),
        (dict(get_layers=hook("freeze", parts=["weight"])), "nothing to train"),
        (dict(pp_loss_fn=here("mean_of_losses")), "one loss for each token"),
        (dict(collator=here("differs_by_rank")), "different micro-batches"),
        (dict(callbacks=[here("Misspelt")]), "on_steps"),
    ],
)
def test_a_wrong_hook_is_refused(changes, words, settings):
    run(2, schedule="1f1b", **settings | changes).refused(words)


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        ({"indent": 2}, "needs a _target_"),
        ({"_target_": "no_such_module.function"}, "cannot import no_such_module.function"),
        ({"_target_": "math.pi"}, "neither a function nor a class"),
        ({"_target_": "textwrap.indent", "prefixx": " "}, "prefixx"),
    ],
)
def test_a_hook_that_cannot_be_loaded(mapping, words):
    with pytest.raises(UserError, match=f"collator.*{words}"):
        load_hook("collator", mapping)


def test_a_hooks_other_keys_are_its_arguments():
    assert load_hook("collator", {"_target_": "json.dumps", "indent": 1})([1]) == json.dumps([1], indent=1)
