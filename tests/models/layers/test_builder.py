"""What `build_layer` does to a layer, and what it leaves to a user's changes."""

import copy

import pytest
import torch
from torch import nn

from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.models.costs import Costs
from pipetune.models.layers.builder import ModelLayers
from support.reference import load_model


def layers_of(model, **settings):
    config = config_from(model_name_or_path=model, **settings)
    source = open_model(config)
    return ModelLayers(source, config)


def deferred_jobs(layers, block):
    layers.gradients.track(layers.parameters.values())
    hidden = torch.ones(5, layers.width, requires_grad=True)
    with layers.gradients.collecting(), layers.gradients.deferring() as jobs:
        block((hidden, torch.arange(5)))[0].sum().backward()
    return len(jobs)


class Subclass(nn.Linear):
    pass


def subclass_a_linear(block):
    old = block.decoder.mlp.up_proj
    block.decoder.mlp.up_proj = Subclass(old.in_features, old.out_features, bias=False)
    block.decoder.mlp.up_proj.weight = old.weight


def patch_a_linear(block):
    linear = block.decoder.mlp.up_proj
    linear.forward = lambda inputs: 2 * nn.Linear.forward(linear, inputs)


def change_a_value(block):
    block.eval().decoder.mlp.up_proj.weight.detach().mul_(2)


@pytest.mark.parametrize("change", [lambda block: None, lambda block: block, change_a_value])
def test_a_block_stays_ours_when_only_its_values_change(change, untied):
    layers = layers_of(untied)
    assert deferred_jobs(layers, layers.specs[1].adapt(change).build()) == 4 and not layers.changed_blocks


@pytest.mark.parametrize(
    "change",
    [
        subclass_a_linear,
        patch_a_linear,
        nn.Sequential,
        lambda block: setattr(block.decoder.mlp, "act_fn", nn.GELU()),
        lambda block: setattr(block.decoder.self_attn, "scaling", 0.1),
        lambda block: setattr(block.decoder.self_attn.config, "sliding_window", 2),
        lambda block: block.decoder.mlp.act_fn.register_forward_hook(lambda *_: None) and None,
    ],
)
def test_any_other_change_takes_transformers_block_and_autograd(change, untied):
    layers = layers_of(untied)
    assert deferred_jobs(layers, layers.specs[1].adapt(change).build()) == 0 and layers.changed_blocks == [0]


def test_a_block_keeps_transformers_classes(untied):
    ours, theirs = layers_of(untied).specs[1].build().decoder, load_model(untied).model.layers[0]
    assert [type(module) for module in ours.modules()] == [type(module) for module in theirs.modules()]


def test_a_copy_of_a_block_computes_with_its_own_weights(untied):
    layers = layers_of(untied)
    block, inputs = layers.specs[1].build(), (torch.randn(5, layers.width), torch.arange(5))
    twin, expected = copy.deepcopy(block), block(inputs)[0].detach()
    for parameter in block.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(twin(inputs)[0], expected)


def test_each_block_has_its_own_cost(untied):
    source = open_model(config_from(model_name_or_path=untied, lora=dict(rank=2, targets=["layers.1.mlp.up_proj"])))
    costs = Costs.of(source, tokens=10, supervised=0, squared_lengths=0, recompute=False)
    adapter = 2 * (source.config.hidden_size + source.config.intermediate_size)
    assert [block.wgrad for block in costs.by_block] == [0, 2 * 10 * adapter, 0, 0, 0, 0]
