"""Tries every causal language model of the installed transformers: each trains exactly, or is refused with a reason.

A type's default config, with fewer blocks, is judged as `pipetune train` judges a user's. A small random model of an
accepted type then takes a step of SGD on packed rows under zero_bubble. Its saved files must hold transformers' update.

    python benchmarks/model_types.py [TYPE ...]
"""

import re
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pipetune.general_util.errors import UserError, one_line
from pipetune.models.arch.hf_config import text_settings, with_text_settings
from pipetune.models.proof import VOCABULARY, prove, random_model, save_text_model, small_settings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import ranks, tiny
from support.reference import mean_loss, stored_tensors

TOLERANCE = 1e-4  # of each tensor's update
BLOCKS = 6  # enough for one of each kind
FAINT = 1e-2  # of the largest update; a smaller one is held to that size
# Some default configs leave sizes open that every real model states, or have a variant that cannot be cut.
STATED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma4": {"hidden_size_per_layer_input": 0},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}


def usual_settings(kind: str) -> dict[str, Any]:
    try:
        settings = transformers.AutoConfig.for_model(kind).to_dict()
    except Exception as error:
        raise UserError(f"transformers has no default config for it: {one_line(error)}") from error
    text = text_settings(settings) | STATED.get(kind, {})
    if isinstance(depth := text.get("num_hidden_layers"), int) and depth > BLOCKS and not text.get("per_layer_config"):
        lists = {key: value[:BLOCKS] for key, value in text.items() if isinstance(value, list) and len(value) == depth}
        text |= lists | {"num_hidden_layers": BLOCKS}
    return with_text_settings(settings, text)


def error_of_a_step(settings: dict[str, Any], folder: Path) -> float | None:
    """The worst tensor's error as a share of its update, or None if the model trains at random even without dropout."""
    small = small_settings(settings)
    text = {
        key: 0.0 if re.search("drop|jitter", key) and isinstance(value, float) else value
        for key, value in text_settings(small).items()
    }
    small = with_text_settings(small, text)
    torch.manual_seed(0)
    model = random_model(small).train()
    (folder / "model").mkdir()
    save_text_model(model, small, folder / "model")
    examples = [
        {key: [each % VOCABULARY if each > 0 else each for each in ids] for key, ids in row.items()}
        for row in tiny.token_examples(4)
    ]
    loss = mean_loss(model, examples)
    if loss != mean_loss(model, examples):
        return None
    loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    expected = revert_weight_conversion(model, gradients)
    ranks.train(
        1,
        model_name_or_path=folder / "model",
        train_file=tiny.write_jsonl(folder / "rows.jsonl", examples),
        output_dir=folder / "run",
        cache_dir=folder / "cache",
        **dict(max_seq_length=64, schedule="zero_bubble", optimizer="sgd", learning_rate=1.0, max_grad_norm=0.0),
    )
    start, end = stored_tensors(folder / "model"), stored_tensors(folder / "run/final")
    floor = FAINT * max(each.norm() for each in expected.values())
    return max(float((start[key] - end[key] - each).norm() / max(floor, each.norm())) for key, each in expected.items())


def judge(kind: str) -> tuple[str, str]:
    try:
        settings = usual_settings(kind)
        prove(settings, "Its config")
    except UserError as refusal:
        return "refused", str(refusal)
    with tempfile.TemporaryDirectory() as folder:
        try:
            error = error_of_a_step(settings, Path(folder))
        except AssertionError as failure:
            return "WRONG", f"the run failed: {failure}"
    if error is None:
        return "accepted", "it routes at random in training, so only its trial compares it"
    return "exact" if error <= TOLERANCE else "WRONG", f"{error:.1e}"


def main() -> None:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    verdicts: dict[str, list[str]] = {"exact": [], "accepted": [], "refused": [], "WRONG": []}
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = judge(kind)
        verdicts[verdict].append(kind)
        print(f"{kind}: {verdict}: {detail}", flush=True)
    for verdict, kinds in verdicts.items():
        print("\n" + textwrap.fill(f"{len(kinds)} {verdict}: {', '.join(kinds)}", 120))
    sys.exit(1 if verdicts["WRONG"] else 0)


if __name__ == "__main__":
    main()
