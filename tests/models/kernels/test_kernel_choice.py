"""Which kernels a GPU takes, and what becomes of one that fails its trial."""

import os
import random
import sys
from functools import partial

import pytest
import torch

from support import tiny
from support.gpus import simulated
from support.ranks import PerRank
from support.reference import assert_same_metrics, assert_same_update, train_plainly
from support.simulated_gpu import V100, Machine

pytestmark = pytest.mark.simulated_gpu

A100, B200 = Machine(capability=(8, 0)), Machine(capability=(10, 0))
CUDNN, TORCH, SDPA = "cuDNN", "torch's variable-length kernel", "SDPA for each example"
PLANS = "cuDNN's plans"
CAPPED = dict(model_type="gemma2", head_dim=8)


def say_choice(config, world, console):
    from pipetune.checkpoint.open_model import open_model
    from pipetune.engine.precision import choose_numerics

    console.say(choose_numerics(config, open_model(config), world, 1).describe())


@pytest.mark.parametrize(
    ("machine", "flash", "model", "kernel", "note"),
    [
        (None, (), {}, CUDNN, None),
        (None, (2,), {}, CUDNN, None),
        (Machine(cudnn=False), (), {}, TORCH, "cuDNN: it is not installed, and is the fastest kernel"),
        (Machine(cudnn=False), (3,), {}, "flash-attn 3", None),
        (Machine(cudnn=False, capability=(8, 0)), (), {}, TORCH, None),
        (None, (2,), CAPPED, "flash-attn 2", None),
        (None, (4,), {}, "flash-attn 4", None),
        (None, (2, 3, 4), {}, "flash-attn 3", None),
        (A100, (4,), {}, TORCH, "flash-attn 4: it needs a Hopper or Blackwell GPU"),
        (A100, (2, 4), {}, "flash-attn 2", "flash-attn 4: it needs"),
        (B200, (2, 3, 4), {}, "flash-attn 4", "flash-attn 3: it needs a Hopper GPU"),
        (V100, (2,), {}, SDPA, "flash-attn 2: it needs an Ampere GPU"),
        (None, (2, 3), dict(attention_dropout=0.1), "flash-attn 2", "flash-attn 3: it has no dropout"),
        (None, (2,), CAPPED | dict(attention_dropout=0.1), SDPA, "no dropout on capped scores"),
        (None, (), dict(head_dim=12), SDPA, None),
    ],
)
def test_the_kernel_fits_the_gpu_and_the_model(machine, flash, model, kernel, note, tmp_path):
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=1, **model)
    output = simulated(machine, flash=flash).train(1, say_choice, model_name_or_path=folder).output
    assert f"{'fp16' if machine is V100 else 'bf16'}, ZeRO stage 1, attention by {kernel}, on 1 x " in output
    assert note in output if note else "Passing over" not in output


def spoil_flash_3(how):
    module = sys.modules["flash_attn_interface"]
    sound = module.flash_attn_varlen_func

    def spoiled(*parts, **options):
        if how == "fails":
            raise RuntimeError("no kernel image is available\nand more lines")
        if how in ("causal", "softmax_scale", "window_size", "softcap"):
            del options[how]
        output = sound(*parts, **options)
        if how == "gradient":
            output.register_hook(lambda gradient: 1.2 * gradient)
        return output * torch.nan if how == "nan" else output

    if os.environ.get("SPOIL", "yes") == "yes":
        module.flash_attn_varlen_func = spoiled


@pytest.mark.parametrize("how", ["fails", "causal", "softmax_scale", "window_size", "softcap", "gradient", "nan"])
def test_auto_passes_over_a_kernel_that_fails_or_differs(how, tmp_path):
    model = tiny.save_model(tmp_path / "model", num_hidden_layers=1, **CAPPED)
    result = simulated(flash=(2, 3)).train(1, say_choice, partial(spoil_flash_3, how), model_name_or_path=model)
    cause = (
        "it fails on a trial input with RuntimeError: no kernel image is available." if how == "fails" else "it differs"
    )
    result.ended_with(0, "attention by flash-attn 2", f"Passing over flash-attn 3: {cause}")


def test_one_ranks_bad_kernel_is_passed_over_by_all_and_refused_by_name(tied):
    run = partial(simulated(flash=(3,)).run, 2, say_choice, partial(spoil_flash_3, "causal"), model_name_or_path=tied)
    env = {"SPOIL": PerRank(["no", "yes"])}
    run(env=env).ended_with(0, f"attention by {CUDNN}", "Passing over flash-attn 3")
    run(env=env, attention="flash").refused("attention=flash cannot run here", "flash-attn 3: it differs")
    run(attention="flash2").refused("flash-attn 2: it is not installed", "attention=auto")


def install_a_build_for_another_torch(folder):
    (folder / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c105Error')")
    del sys.modules["flash_attn"]
    sys.path.insert(0, str(folder))


def test_a_build_that_cannot_be_imported_is_named(tied, tmp_path):
    result = simulated(A100).train(
        1, say_choice, partial(install_a_build_for_another_torch, tmp_path), model_name_or_path=tied
    )
    result.ended_with(0, TORCH, "Passing over flash-attn 2: it cannot be imported: undefined symbol")


def lose_the_launcher_and_spoil_the_wide_matmul():
    from pipetune.models.kernels import choice
    from support.simulated_gpu import kernels

    def fail():
        raise RuntimeError("Failed to find C compiler")

    choice.triton_kernels = fail
    kernels.REPLACED[torch.ops.aten.addmm.dtype_out] = lambda total, left, right, dtype, out: out.copy_(left @ right)


def test_a_run_is_right_without_the_other_kernels_and_says_what_to_install(settings):
    settings |= dict(learning_rate=0.05, max_steps=1)
    result = simulated().train(1, prepare=lose_the_launcher_and_spoil_the_wide_matmul, **settings)
    result.ended_with(0, "Blocks are fused, on plain formulas", "Failed to find C compiler", "apt install gcc")
    result.ended_with(0, "Passing over the matmul")
    reference, tolerance = train_plainly(settings), 4 * torch.finfo(torch.bfloat16).eps
    assert_same_metrics(result.metrics, reference, tolerance)
    assert_same_update(result.output_dir / "final", reference, tolerance)


def spoil_a_triton_kernel(name):
    from pipetune.models.kernels import choice

    kernels = choice.triton_kernels()
    spoiled = {
        "norm": lambda hidden, update, weight, **options: (hidden, hidden * weight),
        "cross_entropy": lambda *parts, **options: kernels.cross_entropy(*parts, **options | dict(scale=2.0)),
        "rope": lambda packed, angles, *others: kernels.rope(packed, None, *others),
    }
    choice.triton_kernels = lambda: kernels._replace(**{name: spoiled[name]})


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("norm", "Passing over Triton's kernels: it differs"),
        ("cross_entropy", "Passing over Triton's kernels: it differs"),
        ("rope", "Blocks are transformers' own: in block 0, "),
    ],
)
def test_a_triton_kernel_that_differs_is_not_used(name, words, tied):
    simulated().train(1, say_choice, partial(spoil_a_triton_kernel, name), model_name_or_path=tied).ended_with(0, words)


def count_cudnns_plans(config, world, console):
    from pipetune.models.attention.packed import Boundaries, cudnn_varlen
    from support.simulated_gpu.state import calls

    draw = random.Random(0)
    for _ in range(12):
        lengths = [draw.randint(20, 100) for _ in range(draw.randint(5, 8))]
        positions = torch.cat([torch.arange(length) for length in lengths]).cuda()
        heads = torch.randn(3, len(positions), 1, 8).bfloat16().cuda().requires_grad_()
        cudnn_varlen(*heads, Boundaries.from_positions(positions), 1.0, 0.0).sum().backward()
        assert heads.grad.isfinite().all()
    console.say(f"{calls['cuDNN']} calls took {calls[PLANS]} plans")


def test_cudnn_needs_few_plans_for_many_shapes(tmp_path):
    """One for the forward pass, and one for each of the totals 256, 384, 512 and 768."""
    simulated().train(1, count_cudnns_plans, output_dir=tmp_path).ended_with(0, "12 calls took 5 plans")
