"""Settings that Hydra composes."""

import re
import shutil
import threading
import warnings

import hydra
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from pipetune.general_util.config.interpolation import escaped
from pipetune.general_util.config.loading import (
    RECIPES,
    ConfigRequest,
    build_config,
    config_from,
    load_config,
    resolve_config,
)
from pipetune.general_util.config.sweep import plan_sweep
from pipetune.general_util.errors import UserError

FILES = {
    "base.yaml": "seed: 1\nmax_steps: 5\nweight_decay: 0.1",
    "model/small.yaml": "# @package _global_\nmodel_name_or_path: tiny",
    "model/large.yaml": "# @package _global_\nmodel_name_or_path: huge\nnum_stages: 8",
    "lora/r4.yaml": "rank: 4\nalpha: ${.rank}",
    "lora/r8.yaml": "rank: 8",
    "run.yaml": """
defaults: [base, {model: small}, {lora: r4}, _self_]
hydra: {run: {dir: .}}
exp_name: first
output_dir: runs/${exp_name}
train_file: ["${oc.env:DATA}/a.jsonl"]
learning_rate: 1e-4
""",
}


@pytest.fixture(autouse=True)
def conf(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA", "/data")
    return tmp_path / "conf"


def composed(*overrides, text=None, warn=lambda text: None):
    if text is not None:
        with open("conf/own.yaml", "w") as file:
            file.write(text)
    return build_config(ConfigRequest(overrides, config_path="conf", config_name="own" if text else "run"), warn)


def by_hydra(conf, *overrides):
    with hydra.initialize_config_dir(str(conf), version_base="1.3"):
        return config_from(**OmegaConf.to_container(hydra.compose("run", list(overrides)), resolve=True))


@pytest.mark.parametrize(
    "overrides",
    [[], ["model=large", "lora=r8", "exp_name=b"], ["+num_stages=2", "~max_steps", "~lora"], ["++seed=${max_steps}"]],
)
def test_the_settings_are_those_that_hydra_gives(conf, overrides):
    assert composed(*overrides) == load_config(overrides, "conf/run.yaml") == by_hydra(conf, *overrides)


def test_a_setting_needs_no_plus_and_is_read_as_its_type(monkeypatch):
    monkeypatch.setenv("STEPS", "12")
    config = composed("num_stages=2", "exp_name=7", "max_steps=${oc.env:STEPS}", "--lora.dropout=0.1")
    assert (config.num_stages, config.output_dir, config.exp_name, config.max_steps) == (2, "runs/7", "7", 12)
    assert (config.lora.rank, config.lora.dropout) == (4, 0.1)


def test_interpolations_read_defaults_variables_and_hydras_node():
    text = "defaults: [{model: small}, _self_]\nsize: a\nrates: {a: 0.5, b: 0.25}\nlearning_rate: ${rates.${size}}\n"
    config = composed("size=b", text=text + "exp_name: ${hydra:runtime.choices.model}-${max_seq_length}-${lora.rank}")
    assert (config.learning_rate, config.exp_name) == (0.25, "small-2048-0")


@pytest.mark.parametrize(
    "text, overrides, words",
    [
        ("lr: 1\nexp_name: x${lr}", [], "lr is not a setting. Did you mean learning_rate?"),
        ("net: {name: a, dtype: b}\nmodel_name_or_path: ${net.name}", [], "net.dtype is not a setting"),
        ("seed: 1", ["sead=2"], "Did you mean seed?"),
        ("seed: 1", ["seed=1,2"], "pipetune train -m"),
        ("seed: 1", ["exp_notes=a=b"], "cannot read the override exp_notes=a=b"),
        ("seed: ???", [], "seed is ??? in the config"),
        ("seed: ${absent}", [], "cannot resolve seed"),
        ("seed: ${seed}", [], "cannot resolve seed"),
        ("exp_name: ${oc.env:ABSENT}", [], "'ABSENT' not found"),
        ("defaults: [{model: medium}]", [], "Could not find 'model/medium'"),
        ("defaults: [{model: small}]", ["model=medium"], "large"),
        ("seed: [1", [], "cannot compose"),
        ("- a", [], "cannot compose"),
        ("1: a", [], "1 is not a setting"),
        ("seed: {a: 1}", [], "seed"),
        ("hydra: {mode: MULTIRUN}", [], "-m"),
    ],
)
def test_a_mistake_is_named(text, overrides, words):
    with pytest.raises(UserError, match=re.escape(words)):
        composed(*overrides, text=text)


@pytest.mark.parametrize(
    "flags, words",
    [
        ({"config_path": "absent"}, "-cp absent is not a folder"),
        ({"config_path": "conf"}, "there is no conf/config.yaml. There are base, run."),
        ({"config_name": "run", "file": "conf/run.yaml"}, "not both"),
    ],
)
def test_a_wrong_flag_is_named(flags, words):
    with pytest.raises(UserError, match=re.escape(words)):
        build_config(ConfigRequest(**flags))


def test_a_folder_named_after_the_time_is_warned_of():
    said = []
    composed("exp_notes=${now:%Y}", warn=said.append)
    assert said == []
    composed("exp_name=${now:%Y}", warn=said.append)
    assert len(said) == 1 and "will not resume" in said[0]


def test_a_recipe_can_be_named_copied_or_built_on(conf):
    recipe = load_config(["exp_notes=${a},b"], "70b-2-nodes")
    assert (recipe.num_stages, recipe.global_batch_size, recipe.learning_rate, recipe.exp_notes) == (
        16,
        128,
        1e-5,
        "${a},b",
    )
    shutil.copy(RECIPES / "70b-2-nodes.yaml", "mine.yaml")
    assert (
        load_config(file="mine.yaml")
        == load_config(file="70b-2-nodes")
        == build_config(ConfigRequest(config_name="70b-2-nodes"))
    )
    assert composed(text="defaults: [recipes/70b-2-nodes, _self_]\nseed: 3") == load_config(["seed=3"], "70b-2-nodes")


def test_python_values_are_seen_by_interpolations_and_stay_literal(conf):
    results = []
    with hydra.initialize_config_dir(str(conf), version_base="1.3"), warnings.catch_warnings(action="error"):
        values = {"exp_name": "${x}", "exp_notes": "???", "overrides": ["model=large"]}
        thread = threading.Thread(target=lambda: results.append(resolve_config("conf/run.yaml", values)))
        thread.start()
        thread.join()
        assert hydra.compose("base").seed == 1  # The caller's own Hydra is as it was.
    assert (results[0].output_dir, results[0].exp_notes, results[0].num_stages) == ("runs/${x}", "???", 8)


@settings(max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.text("\\${}a:"))
def test_escaped_text_resolves_to_itself(text):
    assert OmegaConf.create({"key": escaped(text)}).key == text


def sweep(*overrides, name="run"):
    return plan_sweep(ConfigRequest(overrides, config_name=name, multirun=True), lambda text: None)


def test_a_sweep_gives_each_combination_its_own_places():
    planned = sweep("seed=range(1,3)", "model=glob(*)", "aws_output_bucket=s3://b/p/", "max_steps=9")
    labels = [f"model={model},seed={seed}" for seed in (1, 2) for model in ("large", "small")]
    assert planned.folder == "runs/first" and [job.label for job in planned.jobs] == labels
    for job in planned.jobs:
        places = dict(
            output_dir=f"runs/first/{job.label}",
            aws_output_bucket=f"s3://b/p/{job.label}",
            exp_name=f"first/{job.label}",
        )
        assert job.config == composed(*job.label.split(","), "max_steps=9").with_settings(**places)


def test_a_sweep_keeps_folders_that_differ_and_makes_safe_names(conf):
    assert [job.config.output_dir for job in sweep("exp_name=a,b").jobs] == ["runs/a", "runs/b"]
    folders = [job.config.output_dir for job in sweep(f"model_name_or_path=../x,{'y' * 300}a,{'y' * 300}b").jobs]
    assert len(set(folders)) == 3 and all(folder.count("/") == 2 and len(folder) < 200 for folder in folders)
    (conf / "grid.yaml").write_text(
        "defaults: [run, _self_]\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}"
    )
    assert [job.config.seed for job in sweep(name="grid").jobs] == [1, 2]


def test_a_sweep_of_one_value_finds_its_folder_again_in_a_larger_one():
    assert sweep("seed=choice(1)").jobs[0].config == sweep("seed=1,2").jobs[0].config


@pytest.mark.parametrize(
    "override, words",
    [
        ("seed=1,-1", "In the job seed=-1"),
        ("seed=1,1", "twice"),
        ("seed=interval(0,1)", "no list"),
        ("seed=range(1000000000)", "more than the 1,000 values"),
        ("seed=shuffle(range(1000000000))", "more than the 1,000 values"),
        ("learning_rate=range(0,1,1e-9)", "more than the 1,000 values"),
        ("seed=range(1000) max_steps=range(1000) warmup_steps=range(1000)", "has 1,000,000,000 jobs"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_job(override, words):
    with pytest.raises(UserError, match=words):
        sweep(*override.split())
