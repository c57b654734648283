"""Weights that are not finite, or not in the dtype that they are cast to, going in and coming out."""

import os
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipetune.checkpoint.conversion import convert, export
from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.io.finite import checked_cast
from support import stored, tiny
from support.adapters import save_adapter
from support.generating import answer_cases
from support.plugins import allow_fp16
from support.ranks import run, train

NAME = "model.layers.4.mlp.up_proj.weight"


def with_value(model, folder, value):
    tensors = stored.stored(model)
    tensors[NAME][3, 5] = value
    return stored.with_tensors(model, folder, tensors)


@pytest.mark.parametrize(
    ("value", "word"), [(torch.nan, "NaN"), (torch.inf, "an infinity"), (-torch.inf, "an infinity")]
)
@pytest.mark.parametrize("command", [convert, export])
def test_a_broken_source_is_not_copied(command, value, word, untied, tmp_path):
    with pytest.raises(UserError, match=f"{NAME} in {tmp_path}/source/model.safetensors holds {word}"):
        command(with_value(untied, tmp_path / "source", value), tmp_path / "copy")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("layout", [stored.as_bin, stored.as_older_layer_files])
def test_pytorch_files_are_checked_too(layout, untied, tmp_path):
    folder = layout(with_value(untied, tmp_path / "source", torch.nan), tmp_path / "other")
    with pytest.raises(UserError, match=rf"{NAME} in .*\.(bin|pt) holds NaN"):
        open_model(config_from(model_name_or_path=folder)).read(NAME)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_nan_is_found_at_any_place_in_any_dtype(dtype, untied, tmp_path):
    for place in (0, 700, -1):
        tensors = stored.stored(untied)
        tensors[NAME] = tensors[NAME].to(dtype)
        tensors[NAME].view(-1)[place] = torch.nan
        source = open_model(config_from(model_name_or_path=stored.with_tensors(untied, tmp_path / str(place), tensors)))
        with pytest.raises(UserError, match="holds NaN"):
            source.read(NAME)


@pytest.mark.parametrize(("value", "words"), [(torch.nan, "adapter_model.safetensors holds NaN"), (3e38, "merged in")])
def test_a_broken_adapter_is_not_merged(value, words, untied, tmp_path):
    file = save_adapter(untied, tmp_path / "adapter", lora_alpha=400) / "adapter_model.safetensors"
    tensors = load_file(file)
    tensors["base_model.model.model.layers.4.mlp.up_proj.lora_B.weight"][0, 0] = value
    save_file(tensors, file)
    with pytest.raises(UserError, match=f"layers.4.mlp.up_proj.*{words}"):
        export(tmp_path / "adapter", tmp_path / "merged")


def test_a_value_that_rounds_down_to_the_largest_is_cast():
    assert checked_cast(torch.tensor([-65519.0]), torch.float16, "x", "").item() == -65504
    with pytest.raises(UserError, match="x holds a value of size 65520"):
        checked_cast(torch.tensor([-65520.0]), torch.float16, "x", "")


def test_a_run_on_a_broken_source_names_the_tensor_and_not_the_rate(settings, tied, tmp_path):
    settings["model_name_or_path"] = with_value(tied, tmp_path / "source", torch.nan)
    result = run(2, **settings).refused(f"{NAME} in {tmp_path}/source/model.safetensors holds NaN")
    assert "learning_rate" not in result.output


@pytest.mark.parametrize("answers", [False, True], ids=["train", "generate"])
def test_a_weight_beyond_the_runs_precision_is_refused(answers, settings, tied, tmp_path):
    settings |= dict(model_name_or_path=with_value(tied, tmp_path / "source", 7e4), precision="fp16")
    work = partial(answer_cases, {"": dict(prompts=[[5]])}, tmp_path) if answers else None
    run(1, work, allow_fp16, **settings).refused(f"{NAME} in", "too large for torch.float16", "precision=bf16")


class SetWeight:
    """After the last step, one value of each parameter with `part` in its name becomes `value`."""

    def __init__(self, part, value):
        self.part, self.value = part, float(value)

    def on_step(self, event):
        state = event.engine.stage_state
        for name in [name for name in state.saved if self.part in name]:
            weight = state.parameters[name].detach().clone()
            weight[0, 0] = self.value
            state.set_weight(name, weight)


def spoiled(settings, part, value):
    return settings | dict(max_steps=1, callbacks=[{"_target_": f"{__name__}.SetWeight", "part": part, "value": value}])


def assert_overflow_is_kept(launch, ranks, settings, tmp_path):
    settings["model_name_or_path"] = tiny.save_model(tmp_path / "source", torch.float16)
    final = launch(ranks, **spoiled(settings, NAME, 2.0**17)).succeeded().output_dir / "final"
    assert stored.stored(final)[NAME][0, 0] == 2.0**17
    with pytest.raises(UserError, match=r"too large for torch\.float16"):
        export(final, tmp_path / "narrow", dtype="fp16")


@pytest.mark.parametrize(
    ("ranks", "changes"), [(2, {}), pytest.param(4, dict(num_stages=2, precision="bf16"), marks=pytest.mark.slow)]
)
def test_final_keeps_a_weight_that_the_sources_dtype_cannot_hold(ranks, changes, settings, tmp_path):
    assert_overflow_is_kept(run, ranks, settings | changes, tmp_path)


@pytest.mark.slow
def test_final_keeps_such_a_weight_on_a_gpu(gpus, settings, tmp_path):
    assert_overflow_is_kept(gpus.run, 2, settings | dict(precision="bf16"), tmp_path)


class PoisonAfterSave(SetWeight):
    """The last checkpoint is sound, so only the check of final/ can notice."""

    on_step, on_save = (lambda self, event: None), SetWeight.on_step


@pytest.mark.slow
def test_a_final_adapter_that_is_not_finite_leaves_the_earlier_one(settings):
    settings |= dict(lora=dict(rank=2), schedule="1f1b")
    final = train(2, max_steps=1, **settings).output_dir / "final"
    before = stored.stored(final)
    poison = {"_target_": f"{__name__}.PoisonAfterSave", "part": "layers.5.mlp.up_proj.lora_B", "value": "nan"}
    run(2, max_steps=2, callbacks=[poison], **settings).refused("layers.5.mlp.up_proj.lora_B.weight holds NaN")
    stored.assert_same_bits(stored.stored(final), before)
