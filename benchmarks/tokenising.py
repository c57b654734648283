"""Time and memory of tokenising, beside `datasets.map`; then of packing, and of a warm start.

    python benchmarks/tokenising.py
    python benchmarks/tokenising.py --examples gsm8k_train.jsonl --sizes 100000

Both read the same JSON Lines, apply SmolLM2's chat template, and write ids and labels to disk with the same
number of processes. Their results must be equal. `datasets` maps in batches, with 32-bit columns, and finds the reply
by a shortcut that suits only this template. Imports and loading the tokenizer are not timed; starting workers is.

A warm start is a new process that finds the file, checks and opens its cache, orders an epoch and reads an example.

Memory is the peak sum over all processes, with shared pages counted once and without mapped files.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Ada", "Bo", "Chidi", "Dana", "Emre", "Fen", "Gita", "Hugo"]
THINGS = ["pears", "marbles", "stamps", "coins", "notebooks", "tickets", "walnuts"]
SAMPLE_SECONDS = 0.2


@dataclass(frozen=True)
class Phase:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def generated_examples() -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    while True:
        terms = [generator.randrange(10 ** generator.randint(1, 3)) for _ in range(generator.randint(2, 4))]
        name, things = generator.choice(NAMES), generator.choice(THINGS)
        question = f"{name} finds {', then '.join(map(str, terms))} {things}. How many is that?"
        yield {"question": question, "answer": f"{name} has {sum(terms)} {things}."}


def write_examples(path: Path, count: int, repeated: Path | None) -> None:
    examples = cycle(map(json.loads, repeated.read_bytes().splitlines())) if repeated else generated_examples()
    with path.open("w") as file:
        file.writelines(json.dumps(example) + "\n" for example in islice(examples, count))


def cpu_seconds() -> float:
    """Of this process and of the workers that have ended."""
    return sum(os.times()[:4])


@contextmanager
def timed(result: dict[str, Any], phase: str) -> Iterator[None]:
    start, used = time.monotonic(), cpu_seconds()  # on Linux, the same clock in every process
    yield
    result["phases"][phase] = [start, time.monotonic(), cpu_seconds() - used]


def run_pipetune(folder: Path, processes: int, tokenizer: Any, result: dict[str, Any], warm: bool) -> None:
    from pipetune.data.cache import cached_entries
    from pipetune.data.dataset import open_dataset
    from pipetune.data.sources.resolve import find_sources
    from pipetune.data.tokenization.settings import Settings
    from pipetune.general_util.config.loading import config_from

    config = config_from(train_file=folder / "rows.jsonl", cache_dir=folder / "pipetune", num_workers=processes)
    if not warm:
        with timed(result, "tokenise"):
            (tokens := folder / "pipetune" / "tokens").mkdir(parents=True)
            sources = find_sources("train_file", str(config.train_file))
            cached_entries(tokens, sources, Settings.of(config, tokenizer, len(tokenizer)), processes)
    with timed(result, "open"):
        dataset = open_dataset("train_file", config, tokenizer, len(tokenizer))
        dataset.example(dataset.rows(0)[0][0])
    summary = dataset.summary
    result.update(fingerprint=summary.fingerprint, tokens=summary.tokens)
    result.update(fill=summary.tokens / (summary.rows * config.max_seq_length))


def run_datasets(folder: Path, processes: int, tokenizer: Any, result: dict[str, Any]) -> None:
    import datasets

    turn, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    header = len(tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False))

    def tokenise(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        chats = [
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            for question, answer in zip(batch["question"], batch["answer"], strict=True)
        ]
        all_ids = tokenizer.apply_chat_template(chats, return_dict=False)
        labels = []
        for ids in all_ids:
            start = len(ids) - 1 - ids[::-1].index(turn) + header
            stop = ids.index(end, start) + 1
            labels.append([-100] * start + ids[start:stop] + [-100] * (len(ids) - stop))
        return {"input_ids": all_ids, "labels": labels}

    datasets.disable_progress_bars()
    columns = datasets.Features({name: datasets.List(datasets.Value("int32")) for name in ("input_ids", "labels")})
    with timed(result, "tokenise"):
        rows = datasets.Dataset.from_json(str(folder / "rows.jsonl"), cache_dir=str(folder / "datasets"))
        with timed(result, "map"):
            mapped = rows.map(
                tokenise,
                batched=True,
                num_proc=processes,
                remove_columns=rows.column_names,
                features=columns,
                new_fingerprint="tokens",  # spares it the hashing of the tokenizer
            )
    result["fingerprint"] = fingerprint_of(mapped)


def fingerprint_of(mapped: Any) -> str:
    """As pipetune makes it: a hash of the hashes of each example's ids and labels."""
    fingerprint = hashlib.sha256()
    for batch in mapped.with_format("arrow").iter(10_000):
        ids, labels = (batch[name].combine_chunks() for name in ("input_ids", "labels"))
        ends = (4 * np.cumsum(ids.value_lengths().to_numpy())).tolist()
        ids, labels = (column.flatten().to_numpy().astype("<i4").tobytes() for column in (ids, labels))
        for start, stop in zip([0, *ends], ends, strict=False):
            fingerprint.update(hashlib.sha256(ids[start:stop] + labels[start:stop]).digest()[:8])
    return fingerprint.hexdigest()


def contend(name: str, folder: Path, processes: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    result: dict[str, Any] = {"phases": {}}
    if name == "datasets":
        run_datasets(folder, processes, tokenizer, result)
    else:
        run_pipetune(folder, processes, tokenizer, result, warm=name == "warm")
    result["phases"]["process"] = [None, time.monotonic(), cpu_seconds()]
    (folder / "result.json").write_text(json.dumps(result))


def megabytes(root: psutil.Process) -> float:
    kilobytes = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(ProcessLookupError, FileNotFoundError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return kilobytes * 1024 / 1e6


def measure(name: str, folder: Path, processes: int) -> tuple[dict[str, Any], dict[str, Phase]]:
    command = [sys.executable, __file__, "--contender", name, "--folder", str(folder), "--processes", str(processes)]
    samples, launched = [], time.monotonic()
    with subprocess.Popen(command, env=os.environ | {"TOKENIZERS_PARALLELISM": "false"}) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            samples.append((time.monotonic(), megabytes(root)))
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit(f"{name} failed with status {process.returncode}.")
    result = json.loads((folder / "result.json").read_text())
    phases = {}
    for phase, (start, end, used) in result["phases"].items():
        start = start or launched
        earlier = [size for moment, size in samples if moment < start]
        during = [size for moment, size in samples if start <= moment <= end]
        phases[phase] = Phase(end - start, used, max(earlier[-1:] + during))
    return result, phases


def compare(size: int, folder: Path, processes: int, repeated: Path | None) -> tuple[Phase, Phase]:
    """Prints every phase, and returns the tokenising of pipetune and of datasets."""
    write_examples(folder / "rows.jsonl", size, repeated)
    ours, cold = measure("pipetune", folder, processes)
    theirs, peer = measure("datasets", folder, processes)
    again, warm = measure("warm", folder, processes)
    if not ours["fingerprint"] == theirs["fingerprint"] == again["fingerprint"]:
        sys.exit(f"With {size:,} examples, pipetune and datasets give different ids or labels.")
    print(f"\n{size:,} examples, {ours['tokens']:,} tokens; the same ids and labels; rows {ours['fill']:.2%} full\n")
    print("| | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
    for label, phase in {
        "pipetune: read and tokenise": cold["tokenise"],
        "datasets: read and map": peer["tokenise"],
        "datasets: map alone": peer["map"],
        "pipetune: open the cache and pack": cold["open"],
        "pipetune: warm start": warm["open"],
        "the same, with Python's start, imports and loading the tokenizer": warm["process"],
    }.items():
        print(f"| {label} | {phase.seconds:.2f} | {phase.cpu_seconds:.2f} | {phase.peak_mb:,.0f} |")
    sys.stdout.flush()
    return cold["tokenise"], peer["tokenise"]


def show_growth(results: dict[int, tuple[Phase, Phase]]) -> None:
    """Linear time leaves the time for an example unchanged, and flat memory the peak."""
    print("\n| Examples | pipetune, µs each | datasets, µs each | pipetune, peak MB | datasets, peak MB |")
    print("|---|---|---|---|---|")
    for size, phases in results.items():
        cells = [size, *(1e6 * phase.seconds / size for phase in phases), *(phase.peak_mb for phase in phases)]
        print("| " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="numbers of examples")
    parser.add_argument("--examples", type=Path, help="JSON Lines of question and answer to repeat; default: generated")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)), help="default: the cores")
    parser.add_argument("--folder", help="where to write meanwhile; default: the temporary folder")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.processes, *options.sizes) < 1:
        parser.error("--sizes and --processes must be at least 1")
    if options.examples and not options.examples.is_file():
        parser.error(f"--examples: {options.examples} is not a file")
    if options.contender:
        contend(options.contender, Path(options.folder), options.processes)
        return
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU")
    print(f"{options.processes} processes on {len(os.sched_getaffinity(0))} cores of {processor}; {MODEL}")
    results = {}
    for size in options.sizes:
        with tempfile.TemporaryDirectory(prefix="pipetune-benchmark-", dir=options.folder) as folder:
            results[size] = compare(size, Path(folder), options.processes, options.examples)
    show_growth(results)


if __name__ == "__main__":
    main()
