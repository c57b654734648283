"""Each layout's idle share, step time and memory, beside what `pipetune plan` says of them.

    python benchmarks/layouts.py gsm8k_train.jsonl

docs/benchmarks.md has the method.
"""

import json
import os
import subprocess
from collections import defaultdict
from statistics import mean, median

from harness import (
    GPUS,
    PIPETUNE,
    Work,
    describe_hardware,
    option_parser,
    positive,
    rank_variables,
    read_jsonl,
    scratch_folder,
)


def planned(work: Work, config: str) -> list[dict]:
    ranks = work.options.ranks
    command = [PIPETUNE, "plan", "--jsonl", "--count", str(ranks), "--config", config, *work.options.set]
    output = subprocess.run(command, env=os.environ | rank_variables(ranks), capture_output=True, text=True, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


def measured(work: Work, settings: dict) -> dict[str, float]:
    records = work.through_pipetune("run", **settings)
    rows = read_jsonl(work.folder / "run/metrics.jsonl")[1:]  # the first step warms up
    return {
        "seconds": mean(row["step_seconds"] for row in rows),
        "idle": mean(value for row in rows for key, value in row.items() if key.startswith("waiting_share")),
        "memory": max(rank[-1]["peak_bytes"] for rank in records) / 2**30,
    }


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--steps", type=positive, default=10 if GPUS else 2, help="timed steps, after one to warm up")
    parser.add_argument("--rows", type=positive, default=8, help="in each step")
    parser.add_argument("--row", type=positive, default=2048 if GPUS else 512, help="max_seq_length")
    options = parser.parse_args()

    figures: defaultdict[tuple, list[float]] = defaultdict(list)
    with scratch_folder(options) as folder:
        work = Work.prepare(options, folder, 1, options.steps + 1, max_seq_length=options.row)
        work.settings |= dict(train_file=options.train_file, global_batch_size=options.rows, save_seconds=0)
        for _ in range(options.rounds):
            for plan in planned(work, work.config_file("plan")):
                name = f"{plan['settings']['num_stages']} x {plan['replicas']}, {plan['settings']['schedule']}"
                expected = {"seconds": plan["step_seconds"], "idle": plan["idle"], "memory": max(plan["memory_gib"])}
                for key, value in measured(work, plan["settings"]).items():
                    figures[name, key, "run"].append(value)
                    figures[name, key, "plan"].append(expected[key])

    print(f"{options.model}; {describe_hardware(options.ranks)}; {options.rows} rows of {options.row} tokens a step\n")
    print("| Stages x replicas | Idle | Planned | Step, s | Planned | Peak GiB | Planned |\n" + "|---" * 7 + "|")
    for name in sorted({key[0] for key in figures}):
        cells = [name]
        for key in ("idle", "seconds", "memory"):
            run, plan = (median(figures[name, key, kind]) for kind in ("run", "plan"))
            cells += (
                [f"{run:.1%}", f"{plan:.1%}"]
                if key == "idle"
                else [f"{run:.2f}", f"{plan:.2f} ({plan / run - 1:+.0%})"]
            )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
