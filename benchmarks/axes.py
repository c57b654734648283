"""What tensor and context parallelism save on a rank, and the bytes that each axis sends against `plan`'s.

    python benchmarks/axes.py

The model and the tokens are random. docs/benchmarks.md has the method.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

from harness import GPUS, describe_hardware, positive, read_jsonl, run_pipetune, scratch_folder, write_settings
from transformers import LlamaConfig

import pipetune

MB, GIB = 1e6, 2**30
LAYOUTS = [
    dict(num_stages=2, tensor_parallel=2, schedule="zero_bubble"),
    dict(num_stages=2, context_parallel=2, schedule="1f1b"),
    dict(num_stages=1, tensor_parallel=2, context_parallel=2, schedule="1f1b", activation_checkpointing=True),
    dict(num_stages=1, zero_stage=2, schedule="1f1b"),
    dict(num_stages=1, zero_stage=3, schedule="1f1b"),
]
RANKS = 4
PRECISION = "bf16" if GPUS else "fp32"  # Most CPUs take minutes for a step in bf16.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=positive, default=256, help="the hidden size")
    parser.add_argument("--blocks", type=positive, default=8)
    parser.add_argument("--row", type=positive, default=4096, help="tokens in the long row")
    parser.add_argument("--folder", help="where to write meanwhile; default: the temporary folder")
    options = parser.parse_args()
    options.set = []

    with scratch_folder(options) as folder:
        sizes = dict(hidden_size=options.width, intermediate_size=options.width * 7 // 2, vocab_size=4096)
        heads = dict(num_attention_heads=8, num_key_value_heads=4, max_position_embeddings=options.row)
        LlamaConfig(num_hidden_layers=options.blocks, **sizes, **heads).save_pretrained(folder / "model")
        print(f"{options.blocks} blocks of width {options.width}, {PRECISION}, AdamW; {describe_hardware(RANKS)}\n")
        _memory(options, folder)
        _traffic(options, folder)


def _memory(options: argparse.Namespace, folder: Path) -> None:
    print(f"| One row of {options.row:,} tokens | Activations, MB | Weights and optimiser, MB |\n|---|---|---|")
    alone: dict[str, int] = {}
    for ranks, layout in [(1, {}), (4, {"context_parallel": 4}), (2, {"tensor_parallel": 2})]:
        settings = _settings(folder, rows=1, length=options.row) | layout
        counts = _count("TensorBytes", ranks, settings, options, folder)
        fullest = {key: max(each[key] for each in counts) for key in ("activations", "state")}
        alone = alone or fullest
        cells = [f"{size / MB:,.0f} ({size / alone[key]:.0%})" for key, size in fullest.items()]
        print(f"| {_name(layout) or 'one rank'} | {' | '.join(cells)} |", flush=True)


def _traffic(options: argparse.Namespace, folder: Path) -> None:
    print(f"\n| {RANKS} ranks | Axis | Sent in a step, MB | `plan`, MB |\n|---|---|---|---|")
    for layout in LAYOUTS:
        settings = _settings(folder, rows=8, length=options.row // 32) | layout
        sent = sum(map(Counter, _count("SentBytes", RANKS, settings, options, folder)), Counter())
        for axis, planned in pipetune.plan(gpu="H100", count=RANKS, **settings).best.sent_gib.items():
            if planned or sent[axis]:
                print(f"| {_name(layout)} | {axis} | {sent[axis] / MB:,.2f} | {planned * GIB / MB:,.2f} |", flush=True)


def _settings(folder: Path, rows: int, length: int) -> dict[str, Any]:
    generator = random.Random(0)
    lines = (json.dumps({"input_ids": generator.choices(range(4096), k=length)}) for _ in range(rows))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    settings = dict(
        model_name_or_path=folder / "model", from_scratch=True, train_file=folder / "rows.jsonl", resume=None
    )
    settings |= dict(
        cache_dir=folder / "cache", output_dir=folder / "run", precision=PRECISION, activation_checkpointing=False
    )
    return settings | dict(max_seq_length=length, global_batch_size=rows, max_steps=2, save_seconds=0)


def _count(counter: str, ranks: int, settings: dict[str, Any], options: argparse.Namespace, folder: Path) -> list[Any]:
    callback = {"_target_": f"counters.{counter}", "stem": str(folder / "counts-")}
    run_pipetune(
        write_settings(folder / "run.yaml", **settings, callbacks=[callback]), options, folder / "run.log", ranks
    )
    return [read_jsonl(folder / f"counts-{rank}.jsonl")[0] for rank in range(ranks)]


def _name(layout: dict[str, Any]) -> str:
    return " ".join(f"`{key}={str(value).lower()}`" for key, value in layout.items())


if __name__ == "__main__":
    main()
