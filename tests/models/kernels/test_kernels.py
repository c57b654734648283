"""The element-wise kernels and the split backward pass, against transformers' modules under plain autograd."""

import copy
import functools
import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from pipetune.general_util.errors import UserError
from pipetune.models.kernels import cpu, elementwise
from pipetune.models.kernels.cpu import onednn_matmul
from pipetune.models.kernels.deferred_wgrad import WeightGradients
from pipetune.models.kernels.linear import redirect_gradients
from pipetune.models.kernels.patching import fuse, with_kernel
from pipetune.models.lora.linear import with_lora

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
    redirect_gradients(ours, gradients, may_defer=True)
    with gradients.collecting():
        tables = with_kernel(rotary.to(device)(own_hidden, positions.to(device)), kernels)
        output = ours(own_hidden, position_embeddings=tables)
        with gradients.deferring() as jobs:
            output.backward(gradient.to(device))
    assert len(jobs) == 7 and not any(total.any() for total in sums.values()), "the matmuls should have been deferred"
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
    redirect_gradients(layer, gradients, may_defer=True)
    layer.weight.register_hook(seen.append)
    with gradients.collecting(), gradients.deferring():
        layer(torch.ones(4, 3)).sum().backward()
    assert [gradient.tolist() for gradient in seen] == [[[4.0] * 3] * 2]


class Matmuls(TorchDispatchMode):
    """Counts the multiply-adds of linear layers."""

    work = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_"):
            self.work += args[-2].numel() * args[-1].shape[1]
        elif name == "_linear_pointwise":
            self.work += args[0].numel() * len(args[1])
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["direct", "onednn", "lora"])
def test_recomputation_leaves_out_the_last_matmul_as_stock_does(kind, monkeypatch):
    monkeypatch.setattr(cpu, "_amd_with_onednn", lambda: kind != "direct")
    model = LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=4, attn_implementation="sdpa")
    stock, hidden = LlamaDecoderLayer(model, 0), torch.randn(1, 11, 32, requires_grad=True)
    tables, ours = LlamaRotaryEmbedding(model)(hidden, torch.arange(11)[None]), copy.deepcopy(stock)
    if kind == "lora":
        ours.mlp.down_proj = with_lora(
            ours.requires_grad_(False).mlp.down_proj, SimpleNamespace(rank=2, dropout=0.0, scale=1.0)
        )
        ours.to_empty(device=CPU)
    tracked = [] if kind == "onednn" else ours.parameters()
    gradients = WeightGradients(tracked, lambda parameter: torch.zeros_like(parameter))
    redirect_gradients(ours, gradients, may_defer=False)

    def repeated_work(block):
        counts = []
        for call in (block, functools.partial(checkpoint, block, use_reentrant=False)):
            with Matmuls() as matmuls, gradients.collecting():
                call(hidden, position_embeddings=tables).sum().backward()
            counts.append(matmuls.work)
        return counts[1] - counts[0]

    assert repeated_work(stock) == 11 * 32 * (4 * 32 + 2 * 48)
    assert repeated_work(ours) == repeated_work(stock) + (11 * 48 * 2 if kind == "lora" else 0)  # lora_A feeds lora_B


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
    model = LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
    assert elementwise.try_kernels(elementwise.liger_kernels(), model, CPU, torch.float32) is None


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel")
def test_ligers_kernels_in_tritons_interpreter():
    command = [sys.executable, "-c", "import test_kernels; test_kernels.check_liger()"]
    subprocess.run(command, cwd=os.path.dirname(__file__), env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_never_gets_a_matrix_with_gaps(monkeypatch):
    kernel, dense = torch.ops.mkldnn._linear_pointwise, []

    def noting(left, weight, *others):
        dense.append(weight.is_contiguous() or weight.T.is_contiguous())
        return kernel(left, weight, *others)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", noting)
    weight = torch.randn(700, 1600, generator=torch.Generator().manual_seed(0))
    for right in (weight, weight.T, weight.T.contiguous(), weight[:, :900], weight[:, :900].T):
        left = torch.ones(3, len(right))
        torch.testing.assert_close(onednn_matmul(left, right), left @ right, rtol=1e-4, atol=1e-3)
    assert dense and all(dense)
