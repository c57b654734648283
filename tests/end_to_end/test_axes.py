"""Tensor parallelism, context parallelism, ZeRO-2 and ZeRO-3, against plain transformers and peft."""

from functools import partial

import pytest
import torch

from support import tiny
from support.adapters import save_adapter, with_adapter
from support.comparing import compare
from support.plugins import allow_fp16, hook
from support.preferences import BETA, TEMPLATE, pairs, plain_loss
from support.ranks import run, train
from support.reference import assert_same_metrics, assert_same_update, load_model, mean_loss, train_plainly

TENSOR, CONTEXT = dict(tensor_parallel=2), dict(context_parallel=2)
ONE_F, FOLDED, SPLIT = (dict(schedule=name) for name in ("1f1b", "dualpipev", "zero_bubble"))
ONE_STAGE, RECOMPUTED = dict(num_stages=1), dict(activation_checkpointing=True)
# A large epsilon keeps Adam sensitive to the gradient's scale, and steady where a gradient is nearly zero.
ADAM = dict(optimizer="adamw", learning_rate=0.02, adam_epsilon=1e-2, weight_decay=0.1)
# No degree divides the vocabulary or the MLP, and the padding row is on the second rank.
AWKWARD = dict(vocab_size=263, intermediate_size=47, attention_bias=True, mlp_bias=True, pad_token_id=200)


def model_in(folder, **changes):
    return tiny.save_model(folder / "model", **dict(num_hidden_layers=4) | changes)


@pytest.mark.quick_cases("tensor zero_bubble", "context 1f1b", "zero 3")
@pytest.mark.parametrize(
    ("ranks", "tied", "changes"),
    [
        pytest.param(4, True, TENSOR | ONE_F, id="tensor 1f1b"),
        pytest.param(4, False, TENSOR | FOLDED | RECOMPUTED | dict(zero_stage=1), id="tensor dualpipev recomputed"),
        pytest.param(4, False, TENSOR | SPLIT | ADAM, id="tensor zero_bubble"),
        pytest.param(4, True, TENSOR | ONE_STAGE | dict(offload_optimizer=True), id="tensor replicas offload"),
        pytest.param(4, True, CONTEXT | ONE_F, id="context 1f1b"),
        pytest.param(4, False, CONTEXT | FOLDED | RECOMPUTED | dict(zero_stage=0), id="context dualpipev recomputed"),
        pytest.param(4, True, CONTEXT | SPLIT | ADAM | dict(per_gpu_train_batch_size=2), id="context zero_bubble"),
        pytest.param(4, True, CONTEXT | ONE_STAGE, id="context replicas"),
        pytest.param(3, True, dict(context_parallel=3), id="context of three"),
        pytest.param(8, True, TENSOR | CONTEXT | SPLIT, id="tensor context stages"),
        pytest.param(
            8, True, CONTEXT | ONE_F | dict(num_stages=2, span_hosts="replicas"), id="context stages replicas"
        ),
        pytest.param(3, True, ADAM | dict(zero_stage=2, global_batch_size=7), id="zero 2"),
        pytest.param(3, False, ADAM | dict(zero_stage=3, global_batch_size=7), id="zero 3"),
        pytest.param(4, True, CONTEXT | RECOMPUTED | dict(zero_stage=3), id="zero 3 context recomputed"),
        pytest.param(4, True, TENSOR | dict(zero_stage=3, offload_optimizer=True), id="zero 3 tensor offload"),
        pytest.param(4, False, TENSOR | dict(zero_stage=2, offload_optimizer=True), id="zero 2 tensor offload"),
    ],
)
def test_a_layout(ranks, tied, changes, settings, tmp_path):
    compare(
        ranks, settings | changes | dict(model_name_or_path=model_in(tmp_path, tie_word_embeddings=tied, **AWKWARD))
    )


@pytest.mark.quick_cases("phi3")
@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"llama"}))
def test_a_family_along_both_axes(family, settings, tmp_path):
    """Each rank attends with one head, and two share a key-value head."""
    model = model_in(tmp_path, model_type=family, num_hidden_layers=2, **tiny.FAMILIES[family])
    compare(4, settings | TENSOR | CONTEXT | dict(model_name_or_path=model, max_steps=2))


@pytest.mark.quick_cases("tensor")
@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        pytest.param("phi3", 4, TENSOR | SPLIT, id="tensor"),
        pytest.param("llama", 4, TENSOR | CONTEXT | RECOMPUTED, id="both recomputed"),
        pytest.param("llama", 2, RECOMPUTED | dict(zero_stage=3), id="zero 3 recomputed"),
    ],
)
def test_lora(family, ranks, changes, settings, tmp_path):
    base = model_in(tmp_path, model_type=family, **tiny.FAMILIES[family])
    settings |= changes | dict(model_name_or_path=save_adapter(base, tmp_path / "adapter"))
    compare(ranks, settings, load=partial(with_adapter, base))


@pytest.mark.quick_cases("sigmoid")
@pytest.mark.parametrize(
    ("loss", "changes"),
    [
        pytest.param("sigmoid", TENSOR | CONTEXT, id="sigmoid"),
        pytest.param("orpo", CONTEXT | SPLIT, id="orpo"),
        pytest.param("simpo", TENSOR | ONE_F, id="simpo"),
        pytest.param("ipo", CONTEXT | dict(zero_stage=3), id="ipo zero 3"),
    ],
)
def test_preferences(loss, changes, settings, tmp_path):
    rows, dpo, model = pairs(3), dict(beta=BETA, loss=loss), settings["model_name_or_path"]
    settings |= dict(objective="dpo", dpo=dpo, chat_template=TEMPLATE, max_seq_length=200, packing=False, max_steps=2)
    settings |= dict(train_file=tiny.write_jsonl(tmp_path / "pairs.jsonl", rows), learning_rate=0.02)
    plain = plain_loss(dpo, load_model(model).requires_grad_(False), tiny.byte_tokenizer(TEMPLATE))
    reference = train_plainly(settings, loss=plain, steps=[rows] * 2)
    result = train(4, **settings | changes, eval_file=settings["train_file"])
    *steps, evaluation = result.metrics
    for row, expected in zip(steps, reference.metrics, strict=True):
        assert [row["loss"], row["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=1e-4)
    assert_same_update(result.output_dir / "final", reference, 1e-4)
    assert evaluation["eval_loss"] == pytest.approx(
        plain(load_model(result.output_dir / "final"), rows).item(), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "ranks", "changes"),
    [
        pytest.param("bf16", 4, TENSOR | SPLIT, id="bf16 tensor"),
        pytest.param("fp16", 4, TENSOR | CONTEXT, id="fp16 both"),
        pytest.param("bf16", 2, dict(zero_stage=2), id="bf16 zero 2"),
        pytest.param("fp16", 2, dict(zero_stage=3), id="fp16 zero 3"),
    ],
)
def test_16_bits(precision, ranks, changes, settings):
    settings |= changes | dict(precision=precision, learning_rate=0.05, ds_cfg={"fp16": {"initial_scale_power": 10}})
    tolerance = 4 * torch.finfo({"bf16": torch.bfloat16, "fp16": torch.float16}[precision]).eps
    compare(ranks, settings, tolerance, prepare=allow_fp16)


@pytest.mark.slow
def test_fewer_tokens_than_ranks_and_frozen_layers(settings, tmp_path):
    rows = tiny.token_examples(6, longest=3) + [{"input_ids": [5, 6], "labels": [-100, 6]}] * 2
    frozen = ["embed", "layers.0.", "layers.2.mlp.down"]
    settings |= dict(train_file=tiny.write_jsonl(tmp_path / "short.jsonl", rows), packing=False, context_parallel=4)
    compare(4, settings | dict(get_layers=hook("freeze", parts=frozen)), frozen=frozen)


@pytest.mark.slow
def test_a_users_loss_sees_the_whole_vocabulary(settings):
    result = train(
        2,
        **settings | TENSOR,
        pp_loss_fn={"_target_": "torch.nn.CrossEntropyLoss", "reduction": "none", "label_smoothing": 0.2},
    )
    assert_same_update(
        result.output_dir / "final", train_plainly(settings, loss=partial(mean_loss, label_smoothing=0.2))
    )


@pytest.mark.slow
def test_a_run_moves_through_every_kind_of_layout(settings, tmp_path):
    model = model_in(tmp_path, model_type="phi3", intermediate_size=47, pad_token_id=None, tie_word_embeddings=True)
    settings |= ADAM | dict(model_name_or_path=model, max_steps=6, global_batch_size=4)
    layouts = [
        (4, TENSOR | ONE_F),
        (3, dict(zero_stage=3)),
        (2, CONTEXT),
        (2, dict(zero_stage=2)),
        (4, TENSOR | ONE_STAGE),
    ]
    for step, (ranks, changes) in enumerate(layouts, 1):
        run(ranks, **settings | changes, callbacks=[hook("StopAfter", step=step)]).ended_with(75)
    result, reference = train(2, **settings), train_plainly(settings)
    assert_same_metrics(result.metrics, reference, 1e-5)
    assert_same_update(result.output_dir / "final", reference)
