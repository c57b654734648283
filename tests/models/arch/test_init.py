"""`from_scratch`, against a model that transformers has initialised."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from

SIZES = dict(vocab_size=200, hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=2)


def drawn_and_expected(folder, kind, **settings):
    config = AutoConfig.for_model(kind, num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **SIZES | settings)
    config.save_pretrained(folder)
    source = open_model(config_from(model_name_or_path=folder, from_scratch=True))
    torch.manual_seed(0)
    expected = AutoModelForCausalLM.from_config(config).state_dict()
    return {
        name: (source.read(name), expected[source.key_mapping.names.in_class(name)]) for name in source.all_shapes()
    }


@pytest.mark.parametrize("kind, is_zero", [("gpt_neox", False), ("llama", True)])
def test_the_pad_tokens_row(kind, is_zero, tmp_path):
    tables = drawn_and_expected(tmp_path, kind, pad_token_id=7)["model.embed_tokens.weight"]
    assert [not table[7].any() for table in tables] == [is_zero, is_zero]


@pytest.mark.parametrize(
    "kind, settings",
    [("afmoe", dict(num_experts=8, moe_intermediate_size=16)), ("youtu", dict(q_lora_rank=32, kv_lora_rank=32))],
)
def test_a_type_with_rules_of_its_own_for_matrices(kind, settings, tmp_path):
    for name, (drawn, expected) in drawn_and_expected(tmp_path, kind, **settings).items():
        assert float(drawn.norm()) == pytest.approx(float(expected.norm()), rel=0.1), name
