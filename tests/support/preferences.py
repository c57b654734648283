"""Preference pairs, and training on them as TRL's trainers do it."""

import json
import random
from functools import partial

import pytest
import torch

from . import tiny
from .reference import Reference, assert_same_update, load_model, weights_of
from .rows import chat

# TRL also trains what follows a reply's end token, so nothing does.
TEMPLATE = tiny.CHAT_TEMPLATE.replace("<|end|>\n", "<|end|>")
STEPS, RATE, BETA = 3, 0.02, 0.3


def pairs(count, seed=0):
    generator = random.Random(seed)

    def text():
        return "".join(generator.choices("abcdefg ", k=generator.randint(1, 9)))

    return [
        {
            "prompt": chat(*(text() for _ in range(1 + 2 * (number % 3 == 0)))),
            "chosen": chat("", text())[1:],
            "rejected": chat("", text())[1:],
        }
        for number in range(count)
    ]


def dpo_settings(model, folder, rows=None):
    """Each step has all the pairs, so their order does not matter."""
    return dict(
        model_name_or_path=model,
        train_file=tiny.write_jsonl(folder / "pairs.jsonl", rows or pairs(13)),
        eval_file=tiny.write_jsonl(folder / "held.jsonl", pairs(5, seed=1) if not rows else rows[:5]),
        output_dir=folder / "run",
        cache_dir=folder / "cache",
        chat_template=TEMPLATE,
        objective="dpo",
        dpo=dict(beta=BETA),
        max_seq_length=200,
        global_batch_size=13,
        max_steps=STEPS,
        optimizer="sgd",
        learning_rate=RATE,
        lr_scheduler="constant",
    )


def _trainer_of(dpo, model, reference_model, tokenizer):
    from trl import DPOConfig, DPOTrainer

    loss = dpo.get("loss", "sigmoid")
    if loss in ("sigmoid", "ipo"):
        return partial(DPOConfig, loss_type=loss), partial(DPOTrainer, model, reference_model)
    from trl.experimental import cpo, orpo

    tokenizer.eos_token = "<|end|>"  # these two add the tokenizer's to a reply that ends with another
    shared = dict(remove_unused_columns=False, max_length=200)
    if loss == "orpo":
        return partial(orpo.ORPOConfig, **shared), partial(orpo.ORPOTrainer, model)
    simpo = dict(loss_type="simpo", cpo_alpha=0.0, simpo_gamma=dpo["gamma"])
    return partial(cpo.CPOConfig, **shared, **simpo), partial(cpo.CPOTrainer, model)


def train_with_trl(model, reference_model, settings):
    # Not at the top, since each rank imports this module.
    from datasets import Dataset
    from transformers import TrainerCallback

    rows, held = (
        [json.loads(line) for line in settings[key].read_text().splitlines()] for key in ("train_file", "eval_file")
    )
    tokenizer, result, logs = tiny.byte_tokenizer(settings["chat_template"]), Reference(weights_of(model)), []
    tokenizer.pad_token = tokenizer.eos_token

    class Note(TrainerCallback):
        def on_log(self, args, state, control, **given):
            logs.append(given["logs"])

    make_arguments, make_trainer = _trainer_of(settings["dpo"], model, reference_model, tokenizer)
    arguments = make_arguments(
        output_dir=str(settings["output_dir"].with_name("trl")),
        beta=BETA,
        per_device_train_batch_size=len(rows),
        per_device_eval_batch_size=len(held),
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    datasets = dict(train_dataset=Dataset.from_list(rows), eval_dataset=Dataset.from_list(held))
    trainer = make_trainer(args=arguments, processing_class=tokenizer, callbacks=[Note()], **datasets)
    trainer.train()
    result.metrics, result.end = [*logs[:STEPS], trainer.evaluate()], weights_of(model)
    return result


def assert_like_trl(result, reference, tolerance=1e-4, load=load_model):
    """TRL sums log-probabilities in fp32, whose rounding at -50 is 4e-6 of a margin near 0.1."""
    names = {"loss": "loss", "reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    for row, expected in zip(result.metrics, reference.metrics, strict=True):
        prefix = "eval_" * ("eval_loss" in row)
        further = {key: key for key in ("grad_norm", "nll_loss") if prefix + key in row}
        for ours, theirs in (names | further).items():
            if (ours, row["step"]) != ("reward_accuracy", 1):  # the margins are 0 but for rounding
                assert row[prefix + ours] == pytest.approx(
                    float(expected[prefix + theirs]), rel=tolerance, abs=tolerance
                ), (ours, row)
    assert_same_update(result.output_dir / "final", reference, tolerance, load)


def plain_loss(dpo, reference, tokenizer):
    """The loss of some rows under these `dpo` settings, from the papers' formulas, one sequence at a time."""
    kind, beta, logsigmoid = dpo.get("loss", "sigmoid"), dpo["beta"], torch.nn.functional.logsigmoid

    def scores(model, row, side):
        """The log-probability of each token of the sequence, and of each token of its reply."""
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"])
        every = -torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1].double(), ids[1:], reduction="none")
        return every, every[start - 1 :]

    def of_pair(model, row):
        chosen, rejected = (scores(model, row, side)[1] for side in ("chosen", "rejected"))
        if kind == "simpo":
            return -logsigmoid(beta * (chosen.mean() - rejected.mean()) - dpo.get("gamma", 0.5))
        if kind == "orpo":
            return -beta * logsigmoid(chosen.mean().exp().logit() - rejected.mean().exp().logit())
        chosen, rejected = (
            chosen - scores(reference, row, "chosen")[1],
            rejected - scores(reference, row, "rejected")[1],
        )
        if kind == "ipo":
            return (chosen.mean() - rejected.mean() - 1 / (2 * beta)) ** 2
        return -logsigmoid(beta * (chosen.sum() - rejected.sum()))

    def loss(model, rows):
        mean = torch.stack([of_pair(model, row) for row in rows]).mean()
        return mean - torch.cat([scores(model, row, "chosen")[0] for row in rows]).mean() if kind == "orpo" else mean

    return loss
