"""Opening a model's folder, against what transformers reads from it."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.arch.param_names import EMBEDDING, HEAD
from support import stored, tiny
from support.stored import assert_same_bits, edit_json, read_all


def opened(folder, **settings):
    return open_model(config_from(model_name_or_path=folder, **settings))


def refused(folder, *words, **settings):
    with pytest.raises(UserError) as error:
        read_all(opened(folder, **settings))
    assert all(word in str(error.value) for word in words), error.value


@pytest.fixture
def copy(untied, tmp_path):
    return shutil.copytree(untied, tmp_path / "model")


LAYOUTS = {
    "safetensors": shutil.copytree,
    "sharded": stored.as_sharded,
    "bin": stored.as_bin,
    "bin before zip": partial(stored.as_bin, _use_new_zipfile_serialization=False),
    "sharded bin": stored.as_sharded_bin,
    "layer files": stored.as_older_layer_files,
    "layer files without the zero": partial(stored.as_older_layer_files, name="layer_{}-model_00-model_states.pt"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_every_layout_gives_the_parameters_that_transformers_loads(layout, kind, request, tmp_path):
    model = request.getfixturevalue(kind)
    source = opened(LAYOUTS[layout](model, tmp_path / "a [model] *"))
    assert_same_bits(read_all(source), stored.parameters(model))
    assert torch.equal(source.read(HEAD), stored.load(model).lm_head.weight)


def test_biases_a_head_size_of_its_own_and_16_bits(tmp_path):
    model = tiny.save_model(tmp_path, torch.bfloat16, attention_bias=True, mlp_bias=True, head_dim=16)
    edit_json(model / "config.json", dtype="float32")  # configs are often wrong about it
    source = opened(model)
    assert source.dtype == torch.bfloat16
    assert_same_bits(read_all(source), stored.stored(model))


def test_a_model_saved_without_its_head_class(tied, tmp_path):
    stored.load(tied).model.save_pretrained(tmp_path)
    assert_same_bits(read_all(opened(tmp_path)), stored.parameters(tied))


def test_a_tied_model_that_stores_only_the_head(tied, tmp_path):
    tensors = {HEAD if name == EMBEDDING else name: tensor for name, tensor in stored.stored(tied).items()}
    assert_same_bits(read_all(opened(stored.with_tensors(tied, tmp_path / "model", tensors))), stored.parameters(tied))


@pytest.mark.parametrize("layout", ["safetensors", "bin"])
def test_a_tensor_has_memory_of_its_own(layout, untied, tmp_path):
    folder = LAYOUTS[layout](untied, tmp_path / "model")
    source = opened(folder)
    tensor = source.read(EMBEDDING).zero_()
    assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert source.read(EMBEDDING).any()
    with open("/proc/self/maps") as maps:
        assert str(folder) not in maps.read()


def test_a_config_alone_needs_from_scratch(untied, tmp_path):
    refused(stored.without_weights(untied, tmp_path / "model"), "no weights", "from_scratch=true")


def test_random_weights_follow_transformers_and_the_seed_but_not_the_order_of_reading(tmp_path):
    config = LlamaConfig(
        vocab_size=200,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        attention_bias=True,
        initializer_range=0.05,
        pad_token_id=3,
    )
    config.save_pretrained(tmp_path)
    drawn = read_all(opened(tmp_path, from_scratch=True, seed=1))
    torch.manual_seed(0)
    expected = dict(LlamaForCausalLM(config).named_parameters())
    assert drawn.keys() == expected.keys()
    for name, parameter in expected.items():
        if parameter.dim() == 1:
            assert torch.equal(drawn[name], parameter), name
        else:
            assert drawn[name].shape == parameter.shape
            assert drawn[name].std().item() == pytest.approx(parameter.std().item(), rel=0.1), name
    assert not drawn[EMBEDDING][3].any()
    matrices = [tensor.flatten()[0].item() for tensor in drawn.values() if tensor.dim() == 2]
    assert len(set(matrices)) == len(matrices)

    again = opened(tmp_path, from_scratch=True, seed=1)
    assert_same_bits({name: again.read(name) for name in reversed(drawn)}, drawn)
    assert not torch.equal(opened(tmp_path, from_scratch=True, seed=2).read(HEAD), drawn[HEAD])


def test_from_scratch_leaves_stored_weights_unread(copy):
    (copy / "model.safetensors").write_bytes(b"")
    assert opened(copy, from_scratch=True).read(HEAD).any()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, ["A gpt2 model cannot be cut into stages"]),
        ({"quantization_config": {"bits": 4}}, ["quantised"]),
        ({"num_hidden_layers": 7}, ["lacks weights", "model.layers.6"]),
        ({"num_hidden_layers": 5}, ["no place", "model.layers.5"]),
        ({"num_hidden_layers": 0}, ["num_hidden_layers"]),
        ({"num_hidden_layers": "six"}, ["num_hidden_layers"]),
        ({"intermediate_size": 64}, ["gate_proj", "[48, 32]", "[64, 32]"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads"]),
        ({"hidden_act": "swoosh"}, ["swoosh"]),
        ({"pad_token_id": tiny.VOCAB_SIZE}, ["pad_token_id"]),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, ["spiral"]),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, ["factor"]),
        ({"tie_word_embeddings": True}, ["differs", "tie_word_embeddings"]),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, changes, words):
    edit_json(copy / "config.json", **changes)
    refused(copy, *words)


def test_rope_that_changes_with_the_batch_is_refused_only_where_it_would(copy):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    edit_json(copy / "config.json", rope_parameters=rope, max_position_embeddings=64)
    assert opened(copy, max_seq_length=64).config.rope_parameters["factor"] == 2
    refused(copy, "dynamic", "max_seq_length=64", max_seq_length=65)


@pytest.mark.parametrize("layout", ["safetensors", "bin"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-100], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: b"<html>Not found</html>", "damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_weights_are_named(layout, damage, words, untied, tmp_path):
    folder = LAYOUTS[layout](untied, tmp_path / "model")
    file = folder / {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}[layout]
    file.write_bytes(damage(file.read_bytes()))
    refused(folder, file.name, words)


def test_a_missing_shard_is_named_before_any_is_read(untied, tmp_path):
    folder = stored.as_sharded(untied, tmp_path / "model")
    shard = sorted(folder.glob("model-*"))[-1]
    shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        opened(folder)


def test_integer_weights_are_refused(untied, tmp_path):
    tensors = stored.stored(untied)
    tensors[HEAD] = tensors[HEAD].to(torch.int8)
    refused(stored.with_tensors(untied, tmp_path / "model", tensors), HEAD, "quantised")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("layout", ["bin", "layer files"])
def test_code_in_a_pickle_does_not_run(layout, untied, tmp_path):
    folder = LAYOUTS[layout](untied, tmp_path / "model")
    file = next(folder.glob("pytorch_model.bin" if layout == "bin" else "*/layer_00*"))
    torch.save({"weight": MakesAFolder(tmp_path / "ran")}, file)
    refused(folder, file.name, "could run code")
    assert not (tmp_path / "ran").exists()


def test_layer_files_that_do_not_fit_the_config_are_refused(untied, tmp_path):
    folder = stored.as_older_layer_files(untied, tmp_path / "model")
    block = next(folder.glob("*/layer_03*"))
    torch.save(torch.load(block) | {"self_attn.q_proj.bias": torch.ones(32)}, block)
    refused(folder, block.name, "self_attn.q_proj.bias")
    block.rename(block.with_name("layer_03-model_01-model_states.pt"))
    refused(folder, "tensor-parallel")
    next(folder.glob("*/layer_03*")).unlink()
    refused(folder, "lacks layer files numbered 3")
    (folder / "latest").write_text("global_step9")
    refused(folder, "global_step9", "global_step001")
    refused(folder / "global_step001", "the folder that holds `latest`")


def test_the_wrong_path_says_what_to_give(copy, tmp_path):
    refused(tmp_path / "absent", "no folder")
    refused(copy / "model.safetensors", "is a file")
    refused("https://example.invalid/owner/model", "hub id")
    refused(tmp_path, "these folders in it do: model")
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", "is empty")
    (copy / "config.json").write_text("{")
    refused(copy, "config.json is not valid JSON")
    (copy / "config.json").rename(copy / "adapter_config.json")
    refused(copy, "adapter")


def test_a_checkpoint_of_transformers_trainer_is_a_model(untied, tmp_path):
    folder = stored.as_sharded(untied, tmp_path / "checkpoint-500")
    (folder / "trainer_state.json").write_text("{}")
    (folder / "manifest.json").write_text(json.dumps({"made by": "another tool"}))
    assert_same_bits(read_all(opened(folder)), stored.parameters(untied))


def test_stop_tokens_are_added_to_the_models_own(untied):
    source = opened(untied)
    source.add_stop_tokens([3, 1, 3])
    assert json.loads(source.side_files(torch.float32)["generation_config.json"])["eos_token_id"] == [1, 3]


def test_a_stop_token_that_is_no_id_and_an_empty_template_are_refused(copy):
    (copy / "chat_template.jinja").write_text("")
    refused(copy, "chat_template.jinja is empty")
    edit_json(copy / "generation_config.json", eos_token_id="</s>")
    refused(copy, "generation_config.json", "eos_token_id", chat_template="{{ messages }}")


def test_saved_settings_name_no_path_or_token_of_the_machine_that_wrote_them(copy):
    edit_json(copy / "config.json", _name_or_path="/home/someone/model")
    edit_json(copy / "tokenizer_config.json", token="hf_secret", name_or_path="/home/someone/model")
    for tokens in (None, ["<new>"]):
        saved = b"".join(opened(copy, extended_vocab=tokens).side_files(torch.float32).values())
        assert not any(private in saved for private in (b"hf_secret", b"/home/someone", b"pipetune-tokenizer"))
