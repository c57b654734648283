"""A short run on GSM8K, judged by plain transformers. It exits with 1 if a check fails.

    python benchmarks/gsm8k_quality.py gsm8k_train.jsonl gsm8k_test.jsonl

docs/benchmarks.md has the method.
"""

import random
import sys
from pathlib import Path
from typing import Any

import torch
from harness import (
    GPUS,
    describe_hardware,
    option_parser,
    positive,
    read_jsonl,
    run_pipetune,
    scratch_folder,
    write_settings,
)
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from pipetune.checkpoint.open_model import open_model
from pipetune.data.dataset import open_dataset
from pipetune.general_util.config.loading import load_config
from pipetune.general_util.config.schema import Config

Row = dict[str, str]
LOSS_TOLERANCE = 1e-4
LONGEST_ANSWER = 320  # tokens


class Judge:
    """A model with its own tokenizer, and nothing of pipetune."""

    def __init__(self, name: str | Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to("cuda" if GPUS else "cpu")
        self._ends = set(torch.tensor(self._model.generation_config.eos_token_id).flatten().tolist())

    @torch.no_grad()
    def loss(self, rows: list[Row], max_length: int | None = None) -> float:
        """The mean over the answers' tokens, each answer's end token included."""
        total, count = 0.0, 0
        for row in rows:
            start = len(self._tokens([_question(row)], add_generation_prompt=True))
            ids = self._tokens([_question(row), {"role": "assistant", "content": row["answer"]}])
            end = max(index for index, token in enumerate(ids) if token in self._ends) + 1
            input_ids = torch.tensor([ids[:end][:max_length]], device=self._model.device)
            labels = input_ids.clone()
            labels[:, :start] = -100
            targets = int((labels != -100).sum())
            total += float(self._model(input_ids, labels=labels).loss) * targets
            count += targets
        return total / count

    def answers(self, rows: list[Row]) -> list[tuple[str, bool]]:
        """Each greedy answer, and whether the model ended it."""
        chats = [[_question(row)] for row in rows]
        inputs = self._tokens(chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True)
        outputs = self._model.generate(**inputs.to(self._model.device), max_new_tokens=LONGEST_ANSWER, do_sample=False)
        return [
            (self._tokenizer.decode(ids, skip_special_tokens=True), not self._ends.isdisjoint(ids))
            for ids in outputs[:, inputs["input_ids"].shape[1] :].tolist()
        ]

    def _tokens(self, messages: list, **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(messages, **{"return_dict": False} | options)


def _question(row: Row) -> Row:
    return {"role": "user", "content": row["question"]}


def first_step(config: Config, train_file: Path) -> list[Row]:
    """Only the choice of examples comes from pipetune."""
    source = open_model(config)
    dataset = open_dataset("train_file", config, source.tokenizer, source.config.vocab_size)
    rows = read_jsonl(train_file)
    if dataset.summary.examples != len(rows):
        sys.exit("\n".join(["pipetune does not make one example of each row:", *dataset.summary.notes]))
    return [rows[index] for row in dataset.rows(0)[: config.global_batch_size] for index in row]


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("test_file", type=Path, help="gsm8k_test.jsonl")
    parser.add_argument("--steps", type=positive, default=10, help="each of 4 rows of 512 tokens")
    parser.add_argument("--sample", type=positive, default=24, help="test examples for the loss")
    parser.add_argument("--answers", type=positive, default=8, help="test questions to answer")
    options = parser.parse_args()
    logging.disable_progress_bar()
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make generation many times slower
    if not options.test_file.is_file():
        parser.error(f"{options.test_file} is not a file")
    held_out = read_jsonl(options.test_file)
    random.Random(0).shuffle(held_out)

    with scratch_folder(options) as folder:
        config_file = write_settings(
            folder / "run.yaml",
            model_name_or_path=options.model,
            train_file=options.train_file,
            output_dir=folder / "run",
            cache_dir=folder / "cache",
            precision="fp32",
            max_seq_length=512,
            global_batch_size=4,
            learning_rate=1e-4,
            max_steps=options.steps,
        )
        config = load_config(options.set, config_file)
        first_rows = first_step(config, Path(options.train_file))
        print(f"{options.model}; {describe_hardware(options.ranks)}", flush=True)
        run_pipetune(config_file, options, folder / "pipetune.log")
        metrics = [row for row in read_jsonl(folder / "run/metrics.jsonl") if "loss" in row]
        print(f"Trained for {len(metrics)} steps, on {sum(row['tokens'] for row in metrics):,} tokens.", flush=True)
        judge = Judge(options.model)
        expected, before = judge.loss(first_rows, config.max_seq_length), judge.loss(held_out[: options.sample])
        judge = Judge(folder / "run/final")
        after, answers = judge.loss(held_out[: options.sample]), judge.answers(held_out[: options.answers])

    first, ended = metrics[0]["loss"], sum(ended for _, ended in answers)
    checks = {
        f"First loss {first:.6f}, transformers' {expected:.6f}": abs(first - expected) <= LOSS_TOLERANCE,
        f"Loss on {options.sample} test examples: {before:.4f} before, {after:.4f} from final/": after < before,
        # Greedy decoding sends a model this small into a loop now and then.
        f"{ended} of {len(answers)} answers end within {LONGEST_ANSWER} tokens": ended >= 0.75 * len(answers),
    }
    print(f"\n{held_out[0]['question']}\n\n{answers[0][0]}\n")
    for text in (text for text, has_ended in answers if not has_ended):
        print(f"Not ended: ...{text[-200:]!r}\n")
    for finding, passed in checks.items():
        print(f"{'ok    ' if passed else 'FAILED'} {finding}")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
