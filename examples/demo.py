"""Teach SmolLM2-135M-Instruct, on two pipeline stages, to turn reminders into JSON. `make demo` runs this.

With --method lora it trains an adapter, and with qlora one on a 4-bit base. With --method dpo it learns to prefer a
short confirmation to a long refusal.

A second run goes on where the first one stopped. Delete the folder to start again.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

EXAMPLES = 240
PAIRS = 80
METHODS = {
    "full": {"learning_rate": 2e-4},
    "lora": {"learning_rate": 2e-3, "lora.rank": 16},
    "qlora": {"learning_rate": 2e-3, "lora.rank": 16, "quantize": "nf4"},
    "dpo": {"learning_rate": 1e-5, "objective": "dpo", "eval_fraction": 0.15},
}
REFUSALS = [
    "I'm sorry, but as an AI I don't have the ability to set reminders.",
    "I'm sorry for the confusion, but I can't access your calendar.",
    "I'm sorry, but I can't assist with that.",
]
ACTIONS = ["call", "email", "visit", "meet", "pay", "thank", "pick up", "write to"]
PEOPLE = ["Maria", "Tom", "Aisha", "Ken", "the dentist", "my sister", "the landlord", "the bank"]
CHORES = [
    *("buy milk", "water the plants", "book a flight", "take out the bins", "feed the cat", "clean the oven"),
    *("send the invoice", "back up the laptop", "order new shoes", "wash the car", "bake a cake", "go for a run"),
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
PHRASES = [
    "Remind me to {task} on {day} at {time}.",
    "On {day} at {time} I have to {task}.",
    "I need to {task} at {time} on {day}.",
    "Don't let me forget to {task}: {day}, {time}.",
    "Can you note that I should {task} on {day}, around {time}?",
    "{day}, {time}: {task}",
]
# None of these tasks or phrases is in the training data.
UNSEEN = [
    "Please remind me to renew my passport on Tuesday at 10 am.",
    "I promised to help Olga on Saturday at 2 pm.",
    "At 6 pm on Thursday I want to fix the bike.",
    "How do I remember to return the library books on Monday at 9 am?",
]


def write_examples(path: Path, pairs: bool = False) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(PAIRS if pairs else EXAMPLES):
            errand = f"{generator.choice(ACTIONS)} {generator.choice(PEOPLE)}"
            fields = {
                "task": generator.choice([errand, generator.choice(CHORES)]),
                "day": generator.choice(DAYS),
                "time": f"{generator.randint(1, 11)} {generator.choice(['am', 'pm'])}",
            }
            row = {"prompt": generator.choice(PHRASES).format(**fields), "completion": json.dumps(fields)}
            if pairs:
                confirmation = "Noted: {task} on {day} at {time}.".format(**fields)
                row = {"prompt": row["prompt"], "chosen": confirmation, "rejected": generator.choice(REFUSALS)}
            print(json.dumps(row), file=file)


def train(model: str, data: Path, run: Path, method: str = "full") -> None:
    settings = dict(model_name_or_path=model, train_file=data, output_dir=run, num_stages=2, max_seq_length=256)
    settings |= dict(global_batch_size=4, warmup_steps=2) | METHODS[method]
    pipetune("train", "--nproc", "2", *(f"{key}={value}" for key, value in settings.items()))


def pipetune(*arguments: str) -> None:
    print(f"$ pipetune {shlex.join(arguments)}", flush=True)
    # Two stages need two GPUs, or else the CPU.
    devices = {} if torch.cuda.device_count() >= 2 else {"CUDA_VISIBLE_DEVICES": ""}
    command = [Path(sysconfig.get_path("scripts"), "pipetune"), *arguments]
    with subprocess.Popen(command, env=os.environ | devices) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                continue  # pipetune got the Ctrl-C too, and saves before it stops
    if process.returncode:
        sys.exit(process.returncode)


def answers(model: str | Path) -> list[str]:
    """Plain transformers, with nothing of pipetune."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in UNSEEN]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).generate(
        **inputs, max_new_tokens=40, do_sample=False
    )
    return tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--folder", type=Path, help="for the data and the run (2 GB); default: outputs/demo")
    parser.add_argument("--method", choices=METHODS, default="full")
    options = parser.parse_args()
    options.folder = options.folder or Path("outputs", f"demo-{options.method}".removesuffix("-full"))
    logging.disable_progress_bar()
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make generation many times slower

    options.folder.mkdir(parents=True, exist_ok=True)
    data, run = options.folder / "reminders.jsonl", options.folder / "run"
    write_examples(data, pairs=options.method == "dpo")
    lines = data.read_text().splitlines()
    print(f"{data} has {len(lines)} examples such as\n  {lines[0]}\n")
    train(options.model, data, run, options.method)
    trained = run / "final"
    if options.method in ("lora", "qlora"):
        pipetune("export", str(trained), str(trained := options.folder / "merged"), "--overwrite")
    if options.method == "dpo":  # so few steps move the odds of whole replies, but hardly a greedy answer
        scores = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        print(
            f"\nOn held-out pairs, {scores['eval_reward_accuracy']:.0%} of the chosen replies have gained on the "
            f"rejected ones, by a mean margin of {scores['eval_reward_margin']:.2f}. The model is in {trained}."
        )
        return

    print("\nAnswers to prompts that the model has not seen:", flush=True)
    for prompt, before, after in zip(UNSEEN, answers(options.model), answers(trained), strict=True):
        print(f"\n{prompt}\n  before: {textwrap.shorten(before, 108)}\n  after:  {after}")
    print(f"\nThe model is in {trained}. To train it again, delete {options.folder}.")


if __name__ == "__main__":
    main()
