"""Training speed and memory of pipetune, TRL, a stock DeepSpeed pipeline and torch's pipelining, on the same work.

    python benchmarks/throughput.py gsm8k_train.jsonl

docs/benchmarks.md has the method.
"""

import math
from collections.abc import Iterator
from functools import partial

from harness import GPUS, Work, add_step_options, describe_hardware, option_parser, positive, scratch_folder
from race import Contender, print_ratios, print_speeds, race

CONTENDERS = ["pipetune", "trl", "trl-single", "deepspeed", "pipelining"]
SCHEDULES = ["1F1B", "ZBVZeroBubble", "DualPipeV"]


def useful_operations(work: Work) -> float:
    """Of one step without pipetune's savings: the blocks on every token, and the head on supervised tokens."""
    model, data = work.model_config, work.summary
    queries, keys = model.num_attention_heads * model.head_dim, model.num_key_value_heads * model.head_dim
    block_weights = model.hidden_size * (2 * queries + 2 * keys + 3 * model.intermediate_size)
    blocks = model.num_hidden_layers * (block_weights * data.tokens + queries * data.squared_lengths)
    head = model.hidden_size * model.vocab_size * data.supervised_tokens
    frozen = model.num_hidden_layers * block_weights * data.tokens + head if work.options.lora else 0
    return 6 * (blocks + head) - 2 * frozen


def matrix_rates(work: Work) -> dict[str, float]:
    shape = work.model_config.hidden_size, work.model_config.intermediate_size
    ranks = [rows[0] for rows in work.through_script("rate", "matrix_rate.py", work.options.ranks, mlp_shape=shape)]
    return {kernel: sum(rank[kernel] for rank in ranks) for kernel in ("torch", "oneDNN") if kernel in ranks[0]}


def trainers(work: Work) -> Iterator[Contender]:
    chosen, ranks = work.options.contenders, work.options.ranks
    for name, processes in [("trl", ranks), ("trl-single", 1)]:
        for batch in dict.fromkeys(work.options.trl_batch) if name in chosen else []:
            run = partial(work.through_script, name, "peer_trl.py", processes, batch=batch, lora=work.options.lora)
            yield Contender(f"TRL SFTTrainer, {'DDP' if processes > 1 else 'one process'}, batch {batch}", run, "trl")
    if "deepspeed" in chosen:
        yield Contender("Stock DeepSpeed pipeline", partial(work.through_script, "stock", "peer_deepspeed.py", ranks))


def torch_schedules(work: Work) -> Iterator[Contender]:
    for schedule in work.options.schedules if "pipelining" in work.options.contenders else []:
        task = dict(schedule=schedule, config=work.config_file("pipelining"), set=work.options.set)
        run = partial(work.through_script, "pipelining", "peer_pipelining.py", work.options.ranks, **task)
        yield Contender(f"torch pipelining, {schedule}", run, "pipelining")


def main() -> None:
    parser = option_parser(__doc__)
    add_step_options(parser)
    parser.set_defaults(examples=72 * GPUS or 32, row=2048)
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES, help="torch's")
    usual = [name for name in CONTENDERS if name != "trl-single"]
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument(
        "--trl-batch", nargs="+", type=positive, default=[4, 8] if GPUS else [2, 4], help="examples in a micro-batch"
    )
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train an adapter, against TRL with peft")
    options = parser.parse_args()
    if options.lora:
        options.contenders = [name for name in options.contenders if name.startswith(("pipetune", "trl"))]
        options.set.append(f"lora.rank={options.lora}")
    multiple = math.lcm(*options.trl_batch) * (options.ranks if "trl" in options.contenders else 1)
    if options.examples % multiple and {"trl", "trl-single"} & set(options.contenders):
        parser.error(f"--examples must be a multiple of {multiple}, or TRL would repeat some. Or change --trl-batch.")

    with scratch_folder(options) as folder:
        work = Work.prepare(options, folder, options.examples, options.steps + 1, max_seq_length=options.row)
        work.saves = False
        print(f"{options.model}; {describe_hardware(options.ranks)}\n{work.describe()}")
        rates = matrix_rates(work)
        listed = ", ".join(f"{value / 1e9:,.0f} GFLOP/s by {kernel}" for kernel, value in rates.items())
        print(f"Matrix products, all ranks together: {listed}.\n", flush=True)
        ours = [
            Contender(name, partial(work.through_pipetune, "pipetune", onednn))
            for name, onednn in work.kernels().items()
            if "pipetune" in options.contenders
        ]
        peers, schedules = list(trainers(work)), list(torch_schedules(work))
        race(everyone := ours + peers + schedules, options.rounds)

    share = useful_operations(work) / max(rates.values())
    print_speeds(everyone, work.summary.tokens, lambda seconds: f"{share / seconds:.0%}")
    print_ratios(ours, peers)
    print_ratios(ours[:1], schedules)  # with the same matrix kernel


if __name__ == "__main__":
    main()
