"""Proves and times pipetune on a real GPU, with no network and within nine minutes.

    python benchmarks/gpu_acceptance.py

It runs the GPU tests, then times pipetune and TRL on a random model of Llama 3.2 1B's shape. Without a GPU, --rehearse
goes through the same steps at a toy size. docs/gpus.md has the method.
"""

import argparse
import importlib.util
import json
import math
import os
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
from harness import CORES, GPUS, HERE, PIPETUNE, Records, Work, describe_hardware, positive, scratch_folder
from race import step_seconds
from throughput import useful_operations
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from pipetune.general_util.hardware.gpus import find_gpu

MFU_TARGET, RATIO_TARGET = 0.45, 1.3
TESTS_SHARE = 0.4  # of the time, at most
MIN_SECONDS = 15  # no run gets through its imports in less
# A random model's loss says little about what it computes, so it must agree closely. Its gradient says more.
FIRST_STEP_TOLERANCES = {"loss": 1.5e-4, "grad_norm": 2e-2}
GIB = 2**30
TEST_FILES = ("end_to_end/test_gpu.py", "engine/evaluation", "engine/generation")
FULL = dict(width=2048, blocks=16, heads=32, vocabulary=128256, examples=128, row=2048, steps=5, batches=(16, 8))
TOY = dict(width=64, blocks=2, heads=4, vocabulary=512, examples=8, row=64, steps=2, batches=(4,))

Result = dict[str, Any]


def write_inputs(folder: Path, size: dict[str, Any]) -> None:
    """A random model, and examples of a sixteenth to a half of a row, of which the last two thirds are the reply."""
    torch.manual_seed(0)
    model = LlamaConfig(
        vocab_size=size["vocabulary"],
        hidden_size=size["width"],
        intermediate_size=4 * size["width"],
        num_hidden_layers=size["blocks"],
        num_attention_heads=size["heads"],
        num_key_value_heads=size["heads"] // 4,
        max_position_embeddings=size["row"],
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=1,
    )
    AutoModelForCausalLM.from_config(model, dtype=torch.bfloat16).save_pretrained(folder / "model")
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1}, "<pad>"))  # TRL asks for one
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    tokenizer.save_pretrained(folder / "model")
    generator = random.Random(0)
    with (folder / "train.jsonl").open("w") as file:
        for _ in range(size["examples"]):
            length = generator.randint(size["row"] // 16, size["row"] // 2)
            ids = generator.choices(range(2, size["vocabulary"]), k=length)
            print(json.dumps({"input_ids": ids, "labels": [-100] * (length // 3) + ids[length // 3 :]}), file=file)


def run_tests(log: Path, seconds: float) -> Result:
    chosen = (
        ["-m", "gpu and not slow"] if GPUS else ["-m", "simulated_gpu", "-k", "test_attention_kernels or test_hooks"]
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        f"--numprocesses={min(8, CORES // 2)}",
        "--dist=worksteal",
        *chosen,
    ]
    status = harness.status_of(
        [*command, *(HERE.parent / "tests" / name for name in TEST_FILES)], dict(os.environ), log, seconds
    )
    lines = [line for line in log.read_text().splitlines() if re.search(r"\[ *\d+%\]", line)]
    counts = Counter(word.lower() for line in lines for word in re.findall(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", line))
    ending = "; the time ran out" if status is None else f"; pytest ended with status {status}" if status else ""
    text = ", ".join(f"{count} {word}" for word, count in counts.items()) or "none ran"
    return {"name": "tests", "text": text + ending, "ok": status == 0 and counts["passed"] > 0}


def planned(work: Work) -> Result:
    """By the data sheet, as for a GPU that is not at hand. Any other device is timed."""
    gpu = find_gpu(torch.cuda.get_device_name()) if GPUS else None
    options = ["--gpu", gpu.name] if gpu else []
    log = work.folder / "plan.log"
    harness.run(
        [PIPETUNE, "plan", "--jsonl", "--count=1", *options, "--config", work.config_file("plan"), *work.options.set],
        1,
        log,
    )
    fastest = next(json.loads(line) for line in log.read_text().splitlines() if line.startswith("{"))
    return {"seconds": fastest["step_seconds"], "gib": max(fastest["memory_gib"])}


def contenders(work: Work, batches: tuple[int, ...]) -> Iterator[tuple[str, Callable[[], Records] | str]]:
    """The most telling come first, in case the time runs out. A string says why one cannot run."""
    no_liger = "needs a GPU" if not GPUS else "" if importlib.util.find_spec("liger_kernel") else "needs liger-kernel"

    def ours(name: str, **settings: Any) -> Callable[[], Records]:
        return partial(work.through_pipetune, name, **settings)

    def trl(batch: int, liger: bool = False) -> Callable[[], Records]:
        return partial(
            work.through_script, f"trl-{batch}{'-liger' * liger}", "peer_trl.py", 1, batch=batch, lora=None, liger=liger
        )

    yield "pipetune, defaults", ours("defaults")
    yield f"TRL, batch {batches[0]}", trl(batches[0])
    yield "pipetune, liger=true", no_liger or ours("liger", liger=True)
    yield f"TRL, batch {batches[0]}, Liger", no_liger or trl(batches[0], liger=True)
    yield "pipetune, compile=true", ours("compile", compile=True)
    for batch in batches[1:]:
        yield f"TRL, batch {batch}", trl(batch)


def measured(run: Callable[[], Records]) -> Result:
    records = run()
    first = {key: records[0][0][key] for key in ("loss", "grad_norm")}
    return {"seconds": step_seconds(records), "gib": records[0][-1]["held_bytes"] / GIB, **first}


def report(work: Work, results: dict[str, Result]) -> tuple[str, bool]:
    """The table, and whether all that ran was right. A missed speed target is reported, and is no failure."""
    tests, plan = results["tests"], results["plan"]
    gpu = find_gpu(torch.cuda.get_device_name()) if GPUS else None
    runs = {name: result for name, result in results.items() if name not in ("tests", "plan")}
    timed = {name: result for name, result in runs.items() if "seconds" in result}
    ours, peers = (
        [run["seconds"] for name, run in timed.items() if name.startswith(who)] for who in ("pipetune", "TRL")
    )

    def mfu(seconds: float) -> float:
        return useful_operations(work) / seconds / (gpu.half * 1e12) if gpu else math.nan

    def cell(value: float, form: str) -> str:
        return "-" if math.isnan(value) else format(value, form)

    lines = [
        f"{describe_hardware(1)}; {work.parameters / 1e6:,.1f}M parameters; {work.summary.tokens:,} tokens a step",
        f"{'GPU tests' if GPUS else 'A rehearsal, with no GPU. Tests on the simulated one'}: {tests['text']}\n",
        "| Run | Tokens/s | MFU | Against TRL's best | Peak GiB | plan's error, time | plan's error, memory |",
        "|---" * 7 + "|",
    ]
    for name, run in runs.items():
        if name not in timed:
            lines.append(f"| {name} | {run['text']} |{' |' * 5}")
            continue
        has_plan = name.startswith("pipetune") and "seconds" in plan
        cells = [name, f"{work.summary.tokens / run['seconds']:,.0f}", cell(mfu(run["seconds"]), ".1%")]
        cells += [cell(min(peers, default=math.nan) / run["seconds"], ".2f"), f"{run['gib']:.1f}"]
        cells += [f"{plan[key] / run[key] - 1:+.0%}" if has_plan else "-" for key in ("seconds", "gib")]
        lines.append(f"| {' | '.join(cells)} |")
    agree = bool(timed)
    lines.append("")
    for key, tolerance in FIRST_STEP_TOLERANCES.items():
        values = [run[key] for run in timed.values()]
        is_close = all(math.isclose(value, values[0], rel_tol=tolerance) for value in values)
        listed = ", ".join(f"{value:.4f}" for value in values)
        lines.append(f"The first step's {key}: {listed}{'' if is_close else '. THEY DIFFER'}")
        agree &= is_close
    if "text" in plan:
        lines.append(f"plan: {plan['text']}")
    if gpu and ours and peers:
        lines.append(
            f"pipetune at its best: {mfu(min(ours)):.1%} MFU (target {MFU_TARGET:.0%}), "
            f"{min(peers) / min(ours):.2f}x TRL at its best (target {RATIO_TARGET}x)"
        )
    return "\n".join(lines), agree and all(result.get("ok", True) for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-acceptance"), help="for the results and logs")
    parser.add_argument("--seconds", type=positive, default=510, help="after this long, the rest is not run (510)")
    parser.add_argument("--rehearse", action="store_true", help="at a toy size, which needs no GPU")
    parser.add_argument("--folder", help="where to write meanwhile; default: the temporary folder")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for pipetune")
    options = parser.parse_args()
    if not GPUS and not options.rehearse:
        parser.error("torch sees no GPU. To go through the steps on the CPU, add --rehearse.")
    harness.DEADLINE = time.monotonic() + options.seconds
    os.environ["HF_HUB_OFFLINE"] = "1"
    size, results = TOY if options.rehearse else FULL, {}
    options.output.mkdir(parents=True, exist_ok=True)
    (journal := options.output / "results.jsonl").write_text("")

    def note(result: Result) -> None:
        results[result["name"]] = result
        with journal.open("a") as file:
            print(json.dumps(result), file=file)
        print(json.dumps(result), file=sys.stderr, flush=True)

    def attempt(name: str, measure: Callable[[], Result]) -> None:
        if harness.DEADLINE - time.monotonic() < MIN_SECONDS:
            return note({"name": name, "text": "not run: the time ran out"})
        try:
            note({"name": name} | measure())
        except harness.OutOfTime:
            note({"name": name, "text": "not finished: the time ran out"})
        except (SystemExit, Exception) as failure:  # one bad row must not cost the table
            (log := options.output / (re.sub(r"\W+", "-", name) + ".log")).write_text(str(failure))
            note({"name": name, "text": f"failed; see {log.name}", "ok": False})

    with scratch_folder(options) as folder:
        with ThreadPoolExecutor(1) as pool:  # nothing is timed yet
            tests = pool.submit(run_tests, options.output / "tests.log", TESTS_SHARE * options.seconds)
            write_inputs(folder, size)
            options.model, options.train_file = str(folder / "model"), str(folder / "train.jsonl")
            options.ranks, options.lora = 1, None
            work = Work.prepare(options, folder, size["examples"], size["steps"] + 1, max_seq_length=size["row"])
            work.saves = False
            note(tests.result())
        attempt("plan", partial(planned, work))
        for name, run in contenders(work, size["batches"]):
            if isinstance(run, str):
                note({"name": name, "text": f"not run: {run}"})
            else:
                attempt(name, partial(measured, run))
    table, is_right = report(work, results)
    (options.output / "report.md").write_text(table + "\n")
    print(table)
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
