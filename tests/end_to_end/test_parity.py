"""Each parameter's update, the loss and the gradient norm, against plain transformers and torch.optim."""

import pytest
import torch

from support import tiny
from support.plugins import allow_fp16, hook
from support.ranks import train
from support.reference import assert_same_metrics, assert_same_update, stored_tensors, train_plainly

ONE_F = dict(schedule="1f1b")
FOLDED = dict(schedule="dualpipev")
SPLIT = dict(schedule="zero_bubble")
TWO_BY_TWO = dict(num_stages=2)
# A large epsilon keeps Adam sensitive to the gradient's scale, and steady where a gradient is nearly zero.
ADAM = dict(optimizer="adamw", learning_rate=0.02, adam_epsilon=1e-2, adam_betas=[0.8, 0.9], weight_decay=0.1)


BOTH_WAYS = pytest.mark.parametrize("split", [False, True], ids=["", "zero_bubble"])


def under(changes, split):
    """Every case runs on its own schedule, and on zero_bubble."""
    if not split:
        return ONE_F | changes
    folded = {(1, 6, 1): [1, 2, 1, 1, 2, 1], (3, 3, 2): [2, 1, 1, 1, 2, 1]}
    return changes | SPLIT | {"partition": folded[tuple(changes["partition"])] if "partition" in changes else "auto"}


def compare(ranks, settings, tolerance=1e-5, frozen=(), **options):
    result = train(ranks, **options, **settings)
    reference = train_plainly(settings, frozen)
    assert_same_metrics(result.metrics, reference, tolerance)
    assert_same_update(settings["output_dir"] / "final", reference, tolerance)
    return reference


@pytest.mark.quick_cases(
    "-2 stages tied", "bubble-4 stages folded recomputed", "-2x2 folded zero adamw", "bubble-2x2 offload"
)
@pytest.mark.parametrize(
    ("ranks", "model", "changes"),
    [
        pytest.param(1, "tied", {}, id="1 stage"),
        pytest.param(1, "untied", FOLDED | dict(max_grad_norm=0), id="1 stage folded unclipped"),
        pytest.param(2, "tied", ONE_F, id="2 stages tied"),
        pytest.param(2, "untied", ONE_F | dict(packing=False, per_gpu_train_batch_size=3), id="2 stages unpacked"),
        pytest.param(2, "untied", FOLDED | dict(per_gpu_train_batch_size=2), id="2 stages folded"),
        pytest.param(4, "tied", ONE_F | dict(activation_checkpointing=True), id="4 stages recomputed"),
        pytest.param(4, "untied", ONE_F | dict(zero_stage=1, max_grad_norm=0), id="4 stages zero unclipped"),
        pytest.param(4, "tied", FOLDED | dict(activation_checkpointing=True), id="4 stages folded recomputed"),
        pytest.param(4, "tied", ONE_F | TWO_BY_TWO | dict(zero_stage=0), id="2x2"),
        pytest.param(4, "tied", ONE_F | TWO_BY_TWO | dict(span_hosts="replicas"), id="2x2 zero by replica"),
        pytest.param(4, "untied", FOLDED | TWO_BY_TWO | dict(zero_stage=0, packing=False), id="2x2 folded unpacked"),
        pytest.param(4, "tied", FOLDED | TWO_BY_TWO | ADAM | dict(span_hosts="replicas"), id="2x2 folded zero adamw"),
        pytest.param(4, "tied", ONE_F | TWO_BY_TWO | dict(offload_optimizer=True), id="2x2 offload"),
        pytest.param(2, "tied", FOLDED | ADAM | dict(offload_optimizer=True), id="folded offload adamw"),
        pytest.param(3, "untied", dict(num_stages=1, global_batch_size=7), id="3 replicas uneven batch"),
        pytest.param(3, "tied", dict(partition=[1, 6, 1], zero_stage=1, weight_decay=0.1), id="bare ends zero decay"),
        pytest.param(
            2,
            "tied",
            ONE_F | ADAM | dict(optimizer="adam", lr_scheduler="cosine", warmup_steps=2, num_train_epochs=1.5),
            id="adam cosine second epoch",
        ),
    ],
)
@BOTH_WAYS
def test_fp32(ranks, model, changes, split, settings, request):
    settings |= dict(model_name_or_path=request.getfixturevalue(model), max_grad_norm=0.5) | under(changes, split)
    reference = compare(ranks, settings)
    assert min(row["grad_norm"] for row in reference.metrics) > 0.5, "clipping should be active"


@pytest.mark.quick_cases("zero_bubble-bf16 3 stages", "zero_bubble-fp16 2x2")
@pytest.mark.parametrize(
    ("ranks", "precision", "changes"),
    [
        pytest.param(3, "bf16", ONE_F, id="bf16 3 stages"),
        pytest.param(4, "bf16", FOLDED | TWO_BY_TWO | dict(weight_decay=0.01), id="bf16 2x2 folded"),
        pytest.param(4, "bf16", ONE_F | TWO_BY_TWO | dict(offload_optimizer=True), id="bf16 2x2 offload"),
        pytest.param(4, "fp16", ONE_F | TWO_BY_TWO, id="fp16 2x2"),
        pytest.param(2, "fp16", FOLDED | dict(activation_checkpointing=True), id="fp16 folded recomputed"),
        pytest.param(3, "fp16", ONE_F | dict(offload_optimizer=True), id="fp16 3 stages offload"),
    ],
)
@BOTH_WAYS
def test_16_bits(ranks, precision, changes, split, settings):
    settings |= dict(precision=precision, learning_rate=0.05, max_grad_norm=0.5, **under(changes, split))
    settings["ds_cfg"] = {"fp16": {"initial_scale_power": 10}}
    # Four times the spacing of each format's numbers.
    tolerance = 4 * torch.finfo({"bf16": torch.bfloat16, "fp16": torch.float16}[precision]).eps
    compare(ranks, settings, tolerance, prepare=allow_fp16)


def test_biases_rope_scaling_and_a_padding_row(settings, tmp_path):
    rope = dict(rope_type="llama3", rope_theta=5e4, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    settings["model_name_or_path"] = tiny.save_model(
        tmp_path / "model",
        rope_parameters=rope | dict(original_max_position_embeddings=16),
        attention_bias=True,
        mlp_bias=True,
        head_dim=16,
        pad_token_id=7,
    )
    compare(2, settings | SPLIT | dict(weight_decay=0.1))


@pytest.mark.quick_cases("a whole stage")
@pytest.mark.parametrize(
    ("parts", "changes"),
    [
        pytest.param(["embed", "layers.0.", "layers.1."], dict(partition=[3, 3, 2]), id="a whole stage"),
        pytest.param(["embed"], ONE_F | dict(activation_checkpointing=True, zero_stage=1), id="before recomputation"),
    ],
)
@BOTH_WAYS
def test_frozen_parameters(parts, changes, split, settings):
    compare(3, settings | under(changes, split) | dict(get_layers=hook("freeze", parts=parts)), frozen=parts)


@pytest.mark.parametrize("part", ["embed", "q_proj"])
def test_a_gradient_hook_from_get_layers_counts(part, settings):
    compare(2, settings | SPLIT | dict(get_layers=hook("silence", part=part)), frozen=[part])


@pytest.mark.slow
def test_what_a_users_layer_does_to_its_inputs_does_not_depend_on_the_cut(settings, tmp_path):
    settings |= dict(get_layers=hook("join_examples_and_work_in_place"), learning_rate=0.05)
    whole, cut = train(1, **settings), train(2, **settings | dict(output_dir=tmp_path / "cut", partition=[4, 4]))
    torch.testing.assert_close(*(stored_tensors(result.output_dir / "final") for result in (whole, cut)))


@pytest.mark.slow
def test_frozen_weights_come_back_unrounded_from_bf16(settings):
    settings |= ONE_F | dict(precision="bf16", learning_rate=0.05, get_layers=hook("freeze", parts=["embed"]))
    compare(2, settings, 4 * torch.finfo(torch.bfloat16).eps, frozen=["embed"])


def apply_nccls_rule():
    """NCCL hangs if the first use of the default group is a send between only some of its ranks."""
    distributed, connected = torch.distributed, []
    all_reduce, send = distributed.all_reduce, distributed.isend

    def noting_all_reduce(tensor, *arguments, **options):
        connected.append(options.get("group") is None and len(arguments) < 2)
        return all_reduce(tensor, *arguments, **options)

    def checked_send(*arguments):
        assert any(connected)
        print("sending", flush=True)
        return send(*arguments)

    distributed.all_reduce, distributed.isend = noting_all_reduce, checked_send


def test_all_ranks_connect_before_a_stage_sends(settings):
    compare(3, settings | FOLDED, prepare=apply_nccls_rule)
    assert "sending" in (settings["output_dir"] / "logs/rank-2.log").read_text()


def trace_without_a_compiler():
    compile_module = torch.nn.Module.compile

    def compile_and_say(module, **options):
        print("compiling", type(module).__name__, flush=True)
        compile_module(module, backend="aot_eager", **options)

    torch.nn.Module.compile = compile_and_say


@pytest.mark.slow
def test_compile_takes_transformers_blocks(settings):
    settings |= dict(compile=True, fused_blocks=False, activation_checkpointing=True)
    compare(
        1,
        settings | dict(get_layers=hook("silence", part="q_proj")),
        frozen=["q_proj"],
        prepare=trace_without_a_compiler,
    )
    assert (settings["output_dir"] / "logs/rank-0.log").read_text().count("compiling LlamaDecoderLayer") == 6


def test_compile_leaves_fused_blocks_alone(settings):
    compare(1, settings | dict(compile=True, max_steps=1), prepare=trace_without_a_compiler)
    log = (settings["output_dir"] / "logs/rank-0.log").read_text()
    assert "compile=true changes nothing here: fused blocks need no compiler" in log and "compiling" not in log
