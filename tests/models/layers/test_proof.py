"""Unlisted types prove themselves by their config alone, or are refused with the difference."""

import pytest
import torch
from transformers import AutoConfig

from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.attention.attend import _for_transformers
from pipetune.models.attention.packed import Boundaries, per_example_sdpa
from pipetune.models.layers.proof import prove
from support import tiny
from support.comparing import compare
from support.families import QWEN_TOWER


@pytest.mark.quick_cases("cohere2")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            dict(model_type="cohere2", logit_scale=0.3, sliding_window=5, tie_word_embeddings=True), id="cohere2"
        ),
        pytest.param(dict(model_type="gpt_neox"), id="gpt_neox"),  # Its parts have other names, and its norm a bias.
        pytest.param(dict(model_type="olmo", tie_word_embeddings=True), id="olmo"),  # Its last layer stores nothing.
        pytest.param(
            dict(
                model_type="qwen3_vl_text",
                head_dim=8,
                vocab_size=264,
                rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1]),
                wrapper=dict(model_type="qwen3_vl", vision_config=QWEN_TOWER | dict(deepstack_visual_indexes=[0])),
            ),
            id="qwen3_vl",
        ),
    ],
)
def test_an_unlisted_type_trains_and_says_so(kind, settings, tmp_path):
    model = tiny.save_model(tmp_path / "model", num_hidden_layers=4, pad_token_id=None, **kind)
    result, _ = compare(2, settings | dict(model_name_or_path=model, learning_rate=0.05), first=(1, {}))
    assert "is not a listed type. A small random model with its settings gave transformers' logits" in result.output


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gpt2", {}, "cannot be cut into stages.* it also has wpe"),
        ("phi", {}, "head of a phi model is not a linear layer without a bias"),
        (
            "lfm2",
            dict(layer_types=["conv", "full_attention"]),
            "block 0 is .* off transformers' once examples are packed",
        ),
        ("llama4_text", {}, "output of block 0 is .*: its mask"),  # Its chunks of 8,192 tokens are made to matter.
        ("starcoder2", dict(embedding_dropout=0.1), "output of the embedding is"),
        ("doge", {}, "gives its attention attention_mask"),
        ("mamba", {}, "not a plain stack of attention blocks"),
    ],
)
def test_a_type_that_differs_is_refused_before_any_weights(kind, changes, words, tmp_path):
    AutoConfig.for_model(kind, num_hidden_layers=2, **changes).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=words):
        open_model(config_from(model_name_or_path=tmp_path))


def test_the_trial_takes_the_overrides_and_leaves_the_generator_alone(tmp_path):
    config = AutoConfig.for_model("starcoder2", num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    before = torch.get_rng_state()
    prove(config.to_dict(), "config.json")
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(UserError, match="output of the embedding is"):
        open_model(config_from(model_name_or_path=tmp_path, model_overrides=dict(embedding_dropout=0.2)))


@pytest.mark.parametrize("argument", [dict(position_bias=torch.ones(1)), dict(is_causal=False)])
def test_attention_drops_no_argument(argument):
    heads, boundaries = torch.ones(1, 2, 3, 8), Boundaries.from_positions(torch.arange(3))
    with pytest.raises(UserError, match=f"gives its attention {next(iter(argument))}"):
        _for_transformers(
            torch.nn.Identity(), heads, heads, heads, boundaries=boundaries, kernel=per_example_sdpa, **argument
        )
