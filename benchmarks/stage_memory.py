"""The peak memory of a rank on several stages, against that of one process, with recomputation.

    python benchmarks/stage_memory.py gsm8k_train.jsonl

docs/benchmarks.md has the method.
"""

from functools import partial

from harness import Work, describe_hardware, option_parser, positive, scratch_folder
from race import Contender, race
from transformers import AutoConfig, AutoTokenizer

from pipetune.general_util.text import counted


def main() -> None:
    parser = option_parser(__doc__)
    parser.set_defaults(ranks=4)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--blocks", type=positive, default=80, help="of a random model with --model's other sizes")
    parser.add_argument("--examples", type=positive, default=4, help="in each step")
    parser.add_argument("--row", type=positive, default=256, help="max_seq_length")
    options = parser.parse_args()

    with scratch_folder(options) as folder:
        AutoConfig.from_pretrained(options.model, num_hidden_layers=options.blocks).save_pretrained(folder / "model")
        AutoTokenizer.from_pretrained(options.model).save_pretrained(folder / "model")
        options.model = str(folder / "model")
        settings = dict(from_scratch=True, activation_checkpointing=True, save_seconds=0, max_seq_length=options.row)
        work = Work.prepare(options, folder, options.examples, 2, **settings)
        one, many = (
            Contender(counted(ranks, "stage"), partial(work.through_pipetune, "run", ranks=ranks))
            for ranks in (1, options.ranks)
        )
        race([one, many], options.rounds)

    print(f"{work.parameters / 1e6:,.0f} million parameters; {describe_hardware(options.ranks)}\n{work.describe()}\n")
    print("| Layout | Peak MB per rank, above the idle interpreter | The interpreter |\n|---|---|---|")
    for each in (one, many):
        peaks = " / ".join(f"{peak / 1e6:,.0f}" for peak in each.peaks("added_bytes"))
        print(f"| {each.name} | {peaks} | {(each.peaks()[0] - each.peaks('added_bytes')[0]) / 1e6:,.0f} |")
    print(
        f"\nThe fullest rank has {max(many.peaks('added_bytes')) / max(one.peaks('added_bytes')):.0%} of one process's."
    )


if __name__ == "__main__":
    main()
