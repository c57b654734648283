"""The paths that only a GPU takes: NCCL, the variable-length kernels, pinned saves and compiled blocks."""

import functools
import importlib.util
import os
import shutil
import subprocess

import pytest
import torch

from pipetune.models import attention
from support import tiny
from support.attention import assert_like_masked_attention
from support.plugins import hook
from support.ranks import run, train
from support.reference import assert_same_metrics, assert_same_update, stored_tensors, train_plainly

TOLERANCES = {"fp32": 1e-5, "bf16": 4 * torch.finfo(torch.bfloat16).eps, "fp16": 4 * torch.finfo(torch.float16).eps}


@functools.cache
def visible_gpus():
    if (given := os.environ["PIPETUNE_TEST_GPUS"]) != "all":
        return [name for name in given.split(",") if name]
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(
        ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listed.stdout.split() if listed.returncode == 0 else []


def on_gpus(count):
    if len(visible_gpus()) < count:
        pytest.skip(f"needs {count} GPU(s)")
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible_gpus()[:count])}


def check_kernel(name, config, world, console):
    for seed in range(3):
        assert_like_masked_attention(getattr(attention, name), seed, world.device, torch.bfloat16, TOLERANCES["bf16"])


@pytest.mark.parametrize("kernel", ["per_example_sdpa", "torch_varlen", "flash_varlen"])
def test_attention_kernels(kernel, settings):
    environment = on_gpus(1)
    if kernel == "flash_varlen" and not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    train(1, functools.partial(check_kernel, kernel), env=environment, **settings)


@pytest.mark.parametrize(
    ("gpus", "precision", "changes"),
    [
        (1, "fp32", {}),
        (1, "bf16", dict(attention="sdpa", activation_checkpointing=True)),
        (1, "bf16", dict(compile=True)),
        (1, "bf16", dict(compile=True, schedule="zero_bubble")),
        (1, "bf16", dict(liger=True, schedule="zero_bubble")),
        (1, "fp32", dict(tf32=True)),
        (2, "fp32", dict(schedule="zero_bubble", profile=2)),
        (4, "bf16", dict(schedule="zero_bubble")),
        (4, "bf16", dict(schedule="zero_bubble", num_stages=2)),
        (1, "bf16", dict(offload_optimizer=True, schedule="dualpipev")),
        (1, "fp16", dict(ds_cfg={"fp16": {"initial_scale_power": 10}})),
        (2, "fp32", dict(schedule="1f1b")),
        (2, "bf16", dict(schedule="dualpipev")),
        (3, "bf16", dict(schedule="dualpipev")),
        (4, "bf16", dict(schedule="1f1b")),
        (4, "bf16", dict(schedule="dualpipev", num_stages=2)),
    ],
)
def test_same_numbers(gpus, precision, changes, settings):
    settings |= changes | dict(precision=precision, learning_rate=0.05, max_grad_norm=0.5)
    environment = on_gpus(gpus)
    if changes.get("liger") and not importlib.util.find_spec("liger_kernel"):
        pytest.skip("needs liger-kernel")
    tolerance = TOLERANCES["fp16" if changes.get("tf32") else precision]  # TF32 has fp16's mantissa
    result = train(gpus, env=environment, **settings)
    reference = train_plainly(settings)
    assert_same_metrics(result.metrics, reference, tolerance)
    assert_same_update(settings["output_dir"] / "final", reference, tolerance)


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_resume_is_exact_with_dropout(gpus, settings, tmp_path):
    settings |= dict(env=on_gpus(gpus), model_name_or_path=tiny.save_model(tmp_path / "model", attention_dropout=0.2))
    settings |= dict(optimizer="adamw", learning_rate=0.01, deterministic=True)
    train(gpus, **settings | dict(output_dir=tmp_path / "whole"))
    run(gpus, callbacks=[hook("StopAfter", step=1)], **settings).ended_with(75)
    train(gpus, **settings)
    resumed, whole = (stored_tensors(tmp_path / name / "final") for name in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def forbid_waits_during_passes():
    from pipetune.engine.passes import Passes

    def strictly(method):
        def checked(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            method(*arguments)
            torch.cuda.set_sync_debug_mode("default")

        return checked

    Passes.forward, Passes.backward = strictly(Passes.forward), strictly(Passes.backward)


def test_the_host_never_waits_for_the_device_during_the_passes(settings):
    result = train(1, prepare=forbid_waits_during_passes, env=on_gpus(1), schedule="zero_bubble", **settings)
    assert all(0 < row["compute_share_stage_0"] < 1 for row in result.metrics)
