"""What `build_layer` does to a layer, and what it leaves to a user's changes."""

import copy

import pytest
import torch
from torch import nn

from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.models.attention.packed import per_example_sdpa
from pipetune.models.builder import ModelLayers
from pipetune.models.costs import Costs
from support.reference import load_model


def layers_of(model, **settings):
    config = config_from(model_name_or_path=model, **settings)
    source = open_model(config)
    return ModelLayers(source, config, per_example_sdpa, torch.device("cpu"), source.read)


def deferred_jobs(layers, block):
    layers.gradients.track(layers.parameters.values(), torch.zeros_like)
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


@pytest.mark.parametrize(
    ("change", "jobs"), [(lambda block: None, 7), (subclass_a_linear, 7), (patch_a_linear, 6), (nn.Sequential, 0)]
)
def test_a_weight_gradient_is_deferred_unless_the_user_took_over(change, jobs, untied):
    layers = layers_of(untied)
    assert deferred_jobs(layers, layers.specs[1].adapt(change).build()) == jobs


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
