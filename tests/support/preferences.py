"""Preference pairs, and DPO as TRL's DPOTrainer does it."""

import json
import random

import pytest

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


def train_with_trl(model, reference_model, settings):
    # Not at the top, since each rank imports this module.
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer

    rows, held = (
        [json.loads(line) for line in settings[key].read_text().splitlines()] for key in ("train_file", "eval_file")
    )
    tokenizer, result, logs = tiny.byte_tokenizer(settings["chat_template"]), Reference(weights_of(model)), []
    tokenizer.pad_token = tokenizer.eos_token

    class Note(TrainerCallback):
        def on_log(self, args, state, control, **given):
            logs.append(given["logs"])

    arguments = DPOConfig(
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
    trainer = DPOTrainer(model, reference_model, arguments, processing_class=tokenizer, callbacks=[Note()], **datasets)
    trainer.train()
    result.metrics, result.end = [*logs[:STEPS], trainer.evaluate()], weights_of(model)
    return result


def assert_like_trl(result, reference, tolerance=1e-4, load=load_model):
    """TRL sums log-probabilities in fp32, whose rounding at -50 is 4e-6 of a margin near 0.1."""
    names = {"loss": "loss", "reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    for row, expected in zip(result.metrics, reference.metrics, strict=True):
        prefix = "eval_" * ("eval_loss" in row)
        for ours, theirs in (names | ({} if prefix else {"grad_norm": "grad_norm"})).items():
            if (ours, row["step"]) != ("reward_accuracy", 1):  # the margins are 0 but for rounding
                assert row[prefix + ours] == pytest.approx(
                    float(expected[prefix + theirs]), rel=tolerance, abs=tolerance
                ), (ours, row)
    assert_same_update(result.output_dir / "final", reference, tolerance, load)
