"""What a report says of a run's inputs, and the comparison of several runs."""

import json
import shutil

import numpy as np
import pytest

from pipetune.commands import main as cli
from pipetune.general_util.config.loading import config_as_yaml, config_from
from support.commands import TESTS
from support.report import Page

pytestmark = pytest.mark.filterwarnings("error")
SHARED = dict(model_name_or_path="owner/<b>model", train_file="data.jsonl", max_seq_length=32)


def write_run(folder, steps=3, scale=1.0, evaluated=True, **settings):
    folder.mkdir(parents=True)
    rows = [dict(step=step, loss=scale * (4 - step / 2), lr=1e-5) for step in range(1, steps + 1)]
    rows += [dict(step=step, eval_loss=scale * step) for step in (1, steps) if evaluated]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "training_config.yaml").write_text(config_as_yaml(config_from(**SHARED | settings, output_dir=folder)))
    return folder


def report(page, *arguments):
    assert cli.main(["report", *map(str, arguments)]) == 0
    return Page(page / "report.html")


def test_a_report_shows_the_model_the_data_and_the_settings_but_no_secret(tmp_path):
    secrets = dict(callbacks=[{"_target_": "my.Notify", "token": "hunter2"}], eval_file="https://x.test/a?key=hunter2")
    run = write_run(tmp_path / "run", learning_rate=0.01, **secrets)
    checkpoint = shutil.copytree(TESTS / "stored/version-1/fp32/checkpoint-2", run / "checkpoint-2")
    page = report(run, run)
    inputs, chosen = dict(page.tables["Model and data"]), dict(page.tables["Settings that are not the defaults"])
    assert (inputs["Model"], inputs["Training data"]) == ("owner/<b>model", "data.jsonl")
    assert inputs["Architecture"].startswith("llama, 1 block of") and inputs["An epoch"].startswith(
        "20 examples in 8 rows"
    )
    assert chosen.keys() == {"max_seq_length", "learning_rate", "callbacks"} and chosen["learning_rate"] == "0.01"
    assert dict(page.tables["All settings"])["seed"] == "42" and "my.Notify" in page.source
    assert "hunter2" not in page.source

    (checkpoint / "state.json").write_text("{")
    (run / "training_config.yaml").write_text("no_such_key: 1")
    assert len(report(run, run).warnings) == 2


def test_a_sweeps_folder_compares_its_runs(tmp_path, capsys):
    write_run(tmp_path / "lr=1e-4", steps=5, scale=2, learning_rate=1e-4, exp_name="b")
    write_run(tmp_path / "lr=5e-5%3Ci%3E", evaluated=False, learning_rate=5e-5, exp_name="a")
    (tmp_path / "lr=1/logs").mkdir(parents=True)
    (tmp_path / "notes").mkdir()
    page = report(tmp_path, tmp_path)
    assert page.tables["Settings that differ"] == [
        ["Run", "learning_rate"],
        ["■ lr=5e-5<i>", "5e-05"],
        ["■ lr=1e-4", "0.0001"],
    ]
    assert [row[1:3] for row in page.tables["Results"]] == [["Last step", "Last loss"], ["3", "2.5"], ["5", "3"]]
    np.testing.assert_allclose(page.charts["Loss"].curve(0), [(1, 3.5), (2, 3), (3, 2.5)], rtol=1e-4)
    np.testing.assert_allclose(page.charts["Loss"].curve(1), [(step, 8 - step) for step in range(1, 6)], rtol=1e-4)
    assert dict(page.tables["Model and data"])["Training data"] == "data.jsonl"
    assert page.tables["Settings that are not the defaults"] == [["max_seq_length", "32"]]
    [warning] = page.warnings
    assert "lr=1 has no metrics.jsonl" in warning and warning in capsys.readouterr().out

    # The second run keeps its colour in a chart that lacks the first.
    colour = page.root.xpath("//td//b/@style")[1].removeprefix("color: ")
    assert colour in page.root.xpath("//figure[figcaption='Evaluation loss']//g[@id='curve-0']/path/@style")[0]


def test_named_runs_are_told_apart_and_counted_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a/run")
    write_run(tmp_path / "b/run", seed=1, max_steps=5, packing=False, shuffle=False, train_file="other.jsonl")
    page = report(tmp_path, "a/run", "b/run", tmp_path / "a/run")
    header, *rows = page.tables["Settings that differ"]
    assert header == ["Setting", "■ a/run", "■ b/run"] and ["seed", "42", "1"] in rows and len(rows) == 5
    assert "Training data" not in dict(page.tables["Model and data"])
    assert cli.main(["report", "a/run", "c"]) == 2 and "c does not exist" in capsys.readouterr().err


def test_orpos_nll_loss_is_a_metric_and_not_the_loss_of_a_set(tmp_path):
    run = write_run(tmp_path / "run", evaluated=False)
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(dict(step=3, eval_loss=2, eval_nll_loss=1)) + "\n")
    header, row = report(run, run).tables["Latest metrics"]
    assert header[2:] == ["Evaluation loss", "Loss of the chosen sequences"] and row[0] == "all sets"
