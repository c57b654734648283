"""`model_overrides`, against a model whose own config has those settings."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig

from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from, load_config
from pipetune.general_util.errors import UserError
from pipetune.models.arch.hf_config import context_length
from support import stored, tiny
from support.ranks import run, train
from support.reference import assert_same_update, load_model, train_plainly

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8)
LONGER = dict(max_position_embeddings=32, rope_scaling=dict(rope_type="yarn", factor=4))


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    rope = dict(rope_type="default", rope_theta=500.0)
    return tiny.save_model(tmp_path_factory.mktemp("short"), max_position_embeddings=8, rope_parameters=rope)


def test_a_run_trains_with_them_and_its_result_carries_them(short, settings, tmp_path):
    stretched = tiny.save_model(
        tmp_path / "long", max_position_embeddings=32, rope_parameters=YARN | {"rope_theta": 500.0}
    )
    result = train(2, **settings | dict(model_name_or_path=short, model_overrides=LONGER, context_parallel=2))
    assert "warning" not in result.output
    assert_same_update(result.output_dir / "final", train_plainly(settings | dict(model_name_or_path=stretched)))
    ours, theirs = load_model(result.output_dir / "final").config, load_model(stretched).config
    assert (ours.rope_parameters, ours.max_position_embeddings) == (theirs.rope_parameters, 32)
    older = json.loads((result.output_dir / "final/config.json").read_text())  # for transformers 4
    assert (older["rope_scaling"], older["rope_theta"]) == (YARN, 500.0)
    run(1, **settings | dict(model_name_or_path=short, max_steps=4)).refused("another model", "rope was")


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize(
    "override, rope",
    [
        ("model_overrides.rope_theta=1000", dict(rope_type="default", rope_theta=1000.0)),
        (
            "model_overrides={rope_scaling:{type:linear,factor:2}}",
            dict(rope_type="linear", factor=2.0, rope_theta=500.0),
        ),
        ("model_overrides={rope_parameters:{rope_type:yarn,factor:4}}", YARN | dict(rope_theta=500.0)),
    ],
)
def test_either_spelling_is_laid_over_either(override, rope, is_older, short, tmp_path):
    folder = shutil.copytree(short, tmp_path / "model")
    if is_older:
        stored.edit_json(folder / "config.json", drop=["rope_parameters"], rope_theta=500.0, rope_scaling=None)
    source = open_model(load_config([f"model_name_or_path={folder}", override]))
    (folder / "config.json").write_bytes(source.side_files(torch.float32)["config.json"])
    assert source.config.rope_parameters == AutoConfig.from_pretrained(folder).rope_parameters == rope
    assert context_length(source.config) == 8 * rope.get("factor", 1)


def test_where_rope_depends_on_the_layer_full_attention_is_scaled(tmp_path):
    folder = tiny.save_model(tmp_path, model_type="gemma3_text", **tiny.FAMILIES["gemma3_text"])
    before = AutoConfig.from_pretrained(folder).rope_parameters
    scaling = dict(rope_type="linear", factor=8.0)
    after = open_model(config_from(model_name_or_path=folder, model_overrides={"rope_scaling": scaling})).config
    assert after.rope_parameters == before | {"full_attention": before["full_attention"] | scaling}


@pytest.mark.parametrize(
    "overrides, words",
    [
        ({"max_position_embedding": 1}, "Did you mean max_position_embeddings?"),
        ({"vocab_size": 300}, "extended_vocab"),
        ({"rope_scaling": "yarn"}, "must be a mapping"),
        ({"rope_scaling": {"rope_type": "wool", "factor": 2}}, "with model_overrides has the RoPE type 'wool'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"hidden_size": 64}, "has the shape"),
    ],
)
def test_a_bad_override_is_named(overrides, words, short):
    with pytest.raises(UserError, match=re.escape(words)):
        open_model(config_from(model_name_or_path=short, model_overrides=overrides))
