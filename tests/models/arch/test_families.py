"""Each family against transformers, with examples longer than its window."""

import json
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipetune.checkpoint.conversion import convert, export
from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.attention import packed as attention
from support import tiny
from support.generating import answer_cases, answers_of, plain_answers, plain_model, uneven_prompts
from support.ranks import train
from support.reference import assert_same_metrics, assert_same_update, train_plainly
from support.stored import assert_same_bits, edit_json, read_all, stored, without_weights

QWEN = dict(use_sliding_window=True, sliding_window=5, max_window_layers=3)
GEMMA = dict(sliding_window=5, head_dim=16, query_pre_attn_scalar=2, final_logit_softcapping=1.5, pad_token_id=7)
CASES = {
    "mistral": dict(sliding_window=5, head_dim=16),
    "qwen2": QWEN | dict(tie_word_embeddings=True, vocab_size=264),
    "qwen3": QWEN | dict(head_dim=16),
    "gemma2": GEMMA | dict(attn_logit_softcapping=1.0),
    "gemma3_text": GEMMA
    | dict(
        layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=100.0),
            full_attention=dict(rope_type="linear", rope_theta=1e4, factor=4.0),
        ),
    ),
    "phi3": dict(
        sliding_window=5,
        pad_token_id=None,
        original_max_position_embeddings=128,
        rope_parameters=dict(
            rope_type="longrope",
            rope_theta=1e4,
            partial_rotary_factor=0.5,
            short_factor=[1.0, 3.0],
            long_factor=[2.0, 9.0],
        ),
    ),
}
PROMPTS = uneven_prompts(5, longest=20)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny.save_model(tmp_path_factory.mktemp(name), model_type=name, **CASES[name]) for name in CASES}


def take_few_queries_at_once():
    attention.QUERIES_AT_ONCE = 7


@pytest.mark.quick_cases("gemma2", "qwen3")
@pytest.mark.parametrize("family", CASES)
def test_loss_and_update(family, models, settings):
    # Gemma's activations are large, and at the usual rate three steps would amplify any rounding.
    settings |= dict(model_name_or_path=models[family], schedule="zero_bubble", learning_rate=0.05)
    result = train(3, prepare=take_few_queries_at_once, **settings)
    reference = train_plainly(settings)
    assert_same_metrics(result.metrics, reference)
    assert_same_update(settings["output_dir"] / "final", reference)


@pytest.mark.slow
def test_gemma_in_bf16_with_recomputation(models, settings):
    settings |= dict(model_name_or_path=models["gemma2"], precision="bf16", activation_checkpointing=True, max_steps=1)
    result, reference, tolerance = train(2, **settings), train_plainly(settings), 4 * torch.finfo(torch.bfloat16).eps
    assert_same_metrics(result.metrics, reference, tolerance)
    assert_same_update(settings["output_dir"] / "final", reference, 2 * tolerance)  # it has twice the norms


@pytest.fixture(scope="module")
def answers(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    common = dict(prompts=PROMPTS, max_seq_length=32, generation=dict(max_new_tokens=12), arguments=dict(stop_ids=[1]))
    cases = {family: common | dict(model_name_or_path=str(model)) for family, model in models.items()}
    train(3, partial(answer_cases, cases, folder), prepare=take_few_queries_at_once, output_dir=folder)
    return answers_of(folder)


@pytest.mark.quick_cases("gemma2")
@pytest.mark.parametrize("family", CASES)
def test_greedy_tokens(family, models, answers):
    assert answers[family] == plain_answers(plain_model(models[family]), PROMPTS, 12, stop_ids=[1])


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("format", ["pipetune", "deepspeed"])
def test_convert_and_export(family, format, models, tmp_path):
    convert(models[family], tmp_path / "shards", format=format)
    export(tmp_path / "shards", tmp_path / "back")
    assert_same_bits(stored(tmp_path / "back"), stored(models[family]))
    ids = torch.tensor(PROMPTS[1:2])
    assert torch.equal(*(plain_model(folder)(ids).logits for folder in (tmp_path / "back", models[family])))
    assert json.loads((tmp_path / "back/config.json").read_text())["architectures"] == [
        type(plain_model(models[family])).__name__
    ]


@pytest.mark.parametrize("family", CASES)
def test_random_weights_start_their_norms_as_transformers_does(family, models):
    source = open_model(config_from(model_name_or_path=models[family], from_scratch=True, max_seq_length=32))
    plain, ours = AutoModelForCausalLM.from_config(plain_model(models[family]).config), read_all(source)
    assert all(torch.equal(ours[name], value) for name, value in plain.named_parameters() if value.dim() == 1)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3", dict(model_type="own_code"), "'own_code', for which transformers .* has no causal language model"),
        ("qwen3", dict(model_type=["llama"]), "no causal language model"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "only causal models"),
        ("mistral", dict(sliding_window=0), "sliding_window=0"),
        ("mistral", dict(layer_types=["full_attention"] * 6), "Ministral"),
        ("qwen2", dict(layer_types=["chunked_attention"] * 6), "layer_types"),
        ("phi3", {}, "longrope RoPE scaling, whose frequencies change beyond 128"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_its_config_alone(family, changes, words, models, tmp_path):
    folder = without_weights(models[family], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=words):
        open_model(config_from(model_name_or_path=folder, from_scratch=not changes))
