"""Secrets that settings take from the environment."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipetune.commands import main as cli
from pipetune.commands.plan.train_command import arguments_of_call
from pipetune.engine.resume.settings_record import record_settings
from pipetune.general_util import redaction
from pipetune.general_util.config.loading import (
    ConfigRequest,
    config_as_yaml,
    load_config,
    read_recorded_config,
    resolve_config,
    settings_without_secrets,
)
from pipetune.general_util.config.sweep import plan_sweep
from pipetune.general_util.errors import UserError

VALUE = "open-sesame-4711"


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(redaction, "_secrets", [])
    variables = dict(MINE=VALUE, API_KEY=VALUE, PIN="4711", LOGIN=f"{{user: me, word: {VALUE}}}", SIZE="small")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def loaded(text, *overrides):
    Path("run.yaml").write_text(f"defaults: [_self_]\n{text}")
    return load_config(overrides, "run.yaml")


def read_back(config):
    Path("saved.yaml").write_text(config_as_yaml(config))
    return load_config(file="saved.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "collator: {_target_: m.f, key: '${oc.env:MINE}'}",
        "callbacks: [{_target_: m.C, headers: [{auth: 'Bearer ${oc.env:MINE}, \\${not this}'}]}]",
        "word: ${oc.env:MINE}\neval_file: {a: {_target_: m.f, url: 'https://host/${word}/${seed}'}}",
        "own: {_target_: m.f, key: '${oc.env:MINE}'}\npp_loss_fn: ${own}",
        "collator: {_target_: m.f, pin: '${oc.decode:${oc.env:PIN}}', again: '${.pin}'}",
        "collator: {_target_: m.f, login: '${oc.decode:${oc.env:LOGIN}}'}",
        "train_file: 'postgres://me:${oc.env:MINE}@host/rows'",
        "train_file: ['s3://bucket/a?signature=${oc.env:MINE}']",
        "train_file: 'host=db password=${oc.env:API_KEY}'",
    ],
)
def test_a_secret_stays_an_interpolation_that_gives_the_same_settings(text):
    config = loaded(text).with_settings(seed=3)
    assert "4711" in str(config)
    written = [config_as_yaml(config), json.dumps(settings_without_secrets(config)), str(record_settings(config))]
    assert "4711" not in "".join(written) and "${oc.env:" in written[1]
    assert read_back(config) == config


@settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(*[st.text("\\${}a: '", min_size=1)] * 2)
def test_any_text_around_any_secret_reads_back(monkeypatch, around, secret):
    redaction._secrets.clear()
    monkeypatch.setenv("MINE", secret)
    config = loaded("collator: {_target_: m.f, key: '${oc.env:MINE}'}")
    config = config.with_settings(collator={"_target_": "m.f", "key": around + secret + around}, exp_notes=around)
    assert read_back(config) == config


def test_what_is_no_secret_is_recorded_by_value():
    config = loaded(
        "output_dir: runs/${oc.env:MINE}\nmax_steps: ${oc.env:PIN}\nwidths: {small: 8}\n"
        "collator: {_target_: m.f, width: '${widths.${oc.env:SIZE}}', mode: '${oc.env:ABSENT,quick}'}"
    )
    assert yaml.safe_load(config_as_yaml(config)) == config.model_dump()


def test_a_value_that_the_run_shows_anyway_is_not_hidden_in_messages(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    loaded("exp_name: ${oc.env:MINE}\ncollator: {_target_: m.f, job: '${exp_name}', at: '${oc.env:FOLDER}'}")
    assert redaction.redacted(f"{tmp_path} {VALUE}") == f"{tmp_path} {VALUE}"


@pytest.mark.parametrize(
    "text, words",
    [
        ("exp_name: run-${oc.env:API_KEY}", "exp_name reads"),
        ("collator: {_target_: m.f, key: '${oc.env:API_KEY}'}\noutput_dir: ${collator.key}", "output_dir reads"),
        ("seed: ${oc.env:API_KEY}", "seed must be"),
        ("seed: ${seeds.${oc.env:API_KEY}}\nseeds: {a: 1}", "cannot resolve seed"),
        ("callbacks: {_target_: m.C, key: '${oc.env:MINE}'}", "callbacks must be"),
    ],
)
def test_a_mistake_is_named_without_the_secret(text, words):
    with pytest.raises(UserError, match=words) as caught:
        loaded(text)
    assert VALUE not in str(caught.value)


def test_a_record_can_be_shown_without_its_variables(monkeypatch):
    read_back(loaded("seed: 3\ncollator: {_target_: m.f, key: '${oc.env:MINE}'}"))
    monkeypatch.delenv("MINE")
    recorded = read_recorded_config(Path("saved.yaml"))
    assert (recorded.seed, recorded.collator["key"]) == (3, "${oc.env:MINE}")
    with pytest.raises(UserError, match="'MINE' not found"):
        load_config(file="saved.yaml")


def test_a_sweep_names_its_folders_after_the_variables():
    words = ["output_dir=runs", "collator._target_=m.f", "collator.key=${oc.env:MINE},${oc.env:PIN}"]
    jobs = plan_sweep(ConfigRequest(words, multirun=True), print).jobs
    assert [job.config.collator["key"] for job in jobs] == [VALUE, "4711"]
    assert "4711" not in "".join(job.label + config_as_yaml(job.config) for job in jobs)
    assert all(read_back(job.config) == job.config for job in jobs)


@pytest.mark.parametrize("as_file", [True, False])
def test_the_command_of_a_plan_has_no_secret_and_gives_the_same_settings(as_file, capsys):
    config = loaded("collator: {_target_: m.f, key: '${oc.env:MINE}'}")
    source, changes = "run.yaml" if as_file else config, {"collator.width": 2}
    config = resolve_config(source, changes)
    arguments = arguments_of_call(source, changes, config)
    words = [*arguments.options, *arguments.overrides]
    assert cli.main(["train", *words, "--cfg", "job"]) == 0
    printed = capsys.readouterr().out
    assert printed == config_as_yaml(config) and VALUE not in shlex.join(words) + printed
