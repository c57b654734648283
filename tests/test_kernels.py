"""The element-wise kernels and the split backward pass, against transformers' modules under plain autograd."""

import copy
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from pipetune.general_util.errors import UserError
from pipetune.models import elementwise
from pipetune.models.fusing import fuse, with_kernel
from pipetune.models.gradients import WeightGradients, redirect_gradients

CPU = torch.device("cpu")


def check_block(kernels, dtype=torch.float32, tolerance=1e-5, device=CPU, change=lambda block: None):
    torch.manual_seed(0)
    model = LlamaConfig(
        hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, attn_implementation="sdpa"
    )
    plain = LlamaDecoderLayer(model, 0)
    for norm in (plain.input_layernorm, plain.post_attention_layernorm):
        torch.nn.init.normal_(norm.weight, 1, 0.3)
    change(plain.to(dtype))
    ours = copy.deepcopy(plain).to(device)
    hidden, gradient = torch.randn(2, 1, 11, 32).to(dtype)
    hidden, own_hidden = hidden.double().requires_grad_(), hidden.to(device, copy=True).requires_grad_()
    rotary, positions = LlamaRotaryEmbedding(model), torch.arange(11)[None]
    expected = plain.double()(hidden, position_embeddings=rotary(hidden, positions))
    expected.backward(gradient.double())

    sums = {parameter: torch.zeros_like(parameter, dtype=torch.float32) for parameter in ours.parameters()}
    gradients = WeightGradients(ours.parameters(), sums.__getitem__)
    fuse(ours, kernels)
    redirect_gradients(ours, gradients, may_wait=True)
    with gradients.collecting():
        tables = with_kernel(rotary.to(device)(own_hidden, positions.to(device)), kernels)
        output = ours(own_hidden, position_embeddings=tables)
        with gradients.holding() as jobs:
            output.backward(gradient.to(device))
    assert len(jobs) == 7 and not any(total.any() for total in sums.values()), "the products should have waited"
    for job in jobs:
        job()

    pairs = [(output, expected), (own_hidden.grad, hidden.grad)]
    for own, other in zip(ours.parameters(), plain.parameters(), strict=True):
        pairs.append((sums[own] if own.grad is None else own.grad, other.grad))
    for own, other in pairs:
        assert (own.cpu().double() - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4 * 2**-7)])
def test_own_kernels(dtype, tolerance):
    check_block(elementwise.choose_kernels(False, False, CPU), dtype, tolerance)


def test_the_norm_that_gpus_take():
    check_block(elementwise.choose_kernels(False, False, CPU)._replace(norm=elementwise._torch_norm))


def test_the_formulas_that_get_compiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    check_block(elementwise.choose_kernels(False, True, CPU))


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.mlp, "act_fn", torch.nn.GELU()),
        lambda block: block.mlp.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output),
    ],
)
def test_what_a_user_did_to_the_activation_counts(change):
    check_block(elementwise.choose_kernels(False, False, CPU), change=change)


def test_a_weight_with_a_hook_is_left_to_autograd():
    layer, seen = torch.nn.Linear(3, 2), []
    gradients = WeightGradients(layer.parameters(), lambda parameter: pytest.fail("the hook was bypassed"))
    redirect_gradients(layer, gradients, may_wait=True)
    layer.weight.register_hook(seen.append)
    with gradients.collecting(), gradients.holding():
        layer(torch.ones(4, 3)).sum().backward()
    assert [gradient.tolist() for gradient in seen] == [[[4.0] * 3] * 2]


def test_liger_is_refused_without_a_gpu():
    with pytest.raises(UserError, match="liger=true needs a GPU"):
        elementwise.choose_kernels(True, False, CPU)


def check_liger():
    """Triton's interpreter lacks libdevice, and leaves a kernel's float arguments as Python's."""
    from liger_kernel.ops import rms_norm
    from triton import language
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return language.tensor(interpreter.TensorHandle(np.float32([value]), language.float32), language.float32)

    interpreter._implicit_cvt, rms_norm.rsqrt = with_floats, lambda x: language.rsqrt(x)
    check_block(elementwise.liger_kernels())


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel")
def test_ligers_kernels_in_tritons_interpreter():
    command = [sys.executable, "-c", "import test_kernels; test_kernels.check_liger()"]
    subprocess.run(command, cwd=os.path.dirname(__file__), env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
