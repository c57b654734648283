"""Training speed on a random mixture of experts of 300M parameters, against TRL with each of its expert kernels.

    python benchmarks/experts.py gsm8k_train.jsonl

docs/benchmarks.md has the method.
"""

from functools import partial

import torch
from harness import Work, add_step_options, describe_hardware, option_parser, positive, scratch_folder
from race import Contender, print_ratios, print_speeds, race
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

# Qwen3-30B-A3B's proportions, at a quarter of its width and with half as many experts.
SIZES = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 64, "num_experts_per_tok": 4}
SIZES |= {"num_hidden_layers": 14, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}


def main() -> None:
    parser = option_parser(__doc__)
    add_step_options(parser)
    parser.add_argument("--trl-batch", nargs="+", type=positive, default=[2, 4], help="examples in a micro-batch")
    parser.add_argument("--kernels", nargs="+", default=["grouped_mm", "eager"], help="TRL's for the experts")
    options = parser.parse_args()

    with scratch_folder(options) as folder:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        torch.manual_seed(0)
        config = Qwen3MoeConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, norm_topk_prob=True, **SIZES)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        options.model = str(folder / "model")
        work = Work.prepare(options, folder, options.examples, options.steps + 1, max_seq_length=options.row)
        work.saves = False
        print(f"{work.parameters / 1e6:,.0f}M parameters; {describe_hardware(options.ranks)}\n{work.describe()}\n")
        ours = Contender("pipetune", partial(work.through_pipetune, "pipetune", onednn=False))
        trl = partial(work.through_script, "trl", "peer_trl.py", options.ranks, lora=None)
        peers = [
            Contender(f"TRL, {kernel}, batch {batch}", partial(trl, batch=batch, experts=kernel), "trl")
            for kernel in options.kernels
            for batch in options.trl_batch
        ]
        race([ours, *peers], options.rounds)
    print_speeds([ours, *peers], work.summary.tokens)
    print_ratios([ours], peers)


if __name__ == "__main__":
    main()
