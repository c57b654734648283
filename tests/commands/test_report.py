"""`pipetune report`. test_watching.py has the folder of a real run that was restarted."""

import json
import math
import random
import re

import numpy as np
import pytest

from pipetune.checkpoint.format.lineage import History
from pipetune.checkpoint.format.manifest import MANIFEST, Manifest
from pipetune.commands import main as cli
from pipetune.commands.report.run_data import read_run
from support.report import Page

pytestmark = pytest.mark.filterwarnings("error")

MARKUP = "</td></table><script>alert(1)</script><img src=//x.test/a> {{ 7 * 7 }} &amp; $x^2$ <!-- ünï 答"
STEP_CHARTS = {
    "Loss": "loss",
    "Learning rate": "lr",
    "Gradient norm, before clipping": "grad_norm",
    "Tokens a second": "tokens_per_second",
    "Model FLOPs utilisation (MFU)": "mfu",
    "Peak memory, GiB": "memory_gib_stage_0",
}


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_checkpoint(folder, step, starts=(0,), best=None):
    history = History()
    for start in starts:
        history = history.continued(start, False, 0)
    (folder / f"checkpoint-{step}").mkdir()
    manifest = Manifest("checkpoint", {}, step, best_step=best, history=history)
    (folder / f"checkpoint-{step}" / MANIFEST).write_bytes(manifest.to_bytes())


def report(folder):
    assert cli.main(["report", str(folder)]) == 0
    return Page(folder / "report.html")


def pairs(rows, key):
    return np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None])


def read(folder, key="loss"):
    record = read_run(folder)
    return list(zip(record.series[key].steps, record.series[key].values, strict=True)), record.notes


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Rows with every kind of figure and event, and their report."""
    folder, draw, rows = tmp_path_factory.mktemp("runs") / "<b>run & co", random.Random(0).uniform, []
    for step in range(1, 21):
        row = dict(step=step, loss=draw(1, 3), lr=draw(0, 2e-5), grad_norm=draw(1, 2), tokens=1500, step_seconds=6)
        row |= dict(tokens_per_second=draw(900, 9000), mfu=draw(0.3, 0.5))
        rows.append(row | dict(memory_gib_stage_0=draw(5, 9), memory_gib_stage_1=draw(20, 30)))
    rows[2]["grad_norm"] = 4000
    rows[4]["save_seconds"] = 0.1  # and pruned since
    rows[10]["resumed_from"] = 10
    rows[12] |= dict(skipped=True, grad_norm=None)
    for step, loss in [(5, 2.5), (15, 1.25), (20, 1.5)]:
        rows.append(dict(step=step, eval_loss=loss, eval_bleu=draw(0, 40), eval_exact_match=draw(0, 1)))
        rows[-1] |= {f"eval_{name}_loss": draw(1, 3) for name in ("a_loss", "my-own", "2")}
    write_rows(folder / "metrics.jsonl", rows)
    sample = dict(set=MARKUP, prompt=MARKUP, reference=" two\n  lines", answer="")
    write_rows(folder / "samples.jsonl", [sample | dict(step=5), sample | dict(step=20, answer=MARKUP)])
    write_checkpoint(folder, 15, starts=(0, 10), best=15)
    write_checkpoint(folder, 20, starts=(0, 10, 17, 15), best=15)  # the start from 17 was given up
    (folder / "training_config.yaml").write_text("best_metric: eval_bleu")
    return rows, report(folder)


@pytest.mark.parametrize("title, key", STEP_CHARTS.items())
def test_a_curve_has_the_values_of_the_metrics(title, key, whole):
    rows, page = whole
    np.testing.assert_allclose(page.charts[title].curve(), pairs(rows, key), rtol=1e-4)
    assert page.charts[title].is_log == (key == "grad_norm")


def test_each_set_and_stage_has_a_named_curve(whole):
    rows, page = whole
    lines = {
        "Loss": {"training": "loss", "evaluation": "eval_loss"},
        "Evaluation loss": {"all sets": "eval_loss"} | {n: f"eval_{n}_loss" for n in ("a_loss", "my-own", "2")},
        "Peak memory, GiB": {"stage 0": "memory_gib_stage_0", "stage 1": "memory_gib_stage_1"},
    }
    for title, keys in lines.items():
        assert page.charts[title].texts[-len(keys) :] == list(keys)
        for number, key in enumerate(keys.values()):
            np.testing.assert_allclose(page.charts[title].curve(number), pairs(rows, key), rtol=1e-4)
    for title, key in {"BLEU": "eval_bleu", "Exact match": "eval_exact_match"}.items():
        np.testing.assert_allclose(page.charts[title].curve(), pairs(rows, key), rtol=1e-4)
    header, together, *_ = page.tables["Latest metrics"]
    assert dict(zip(header, together, strict=True))["Evaluation loss"] == "1.5000"


def test_every_chart_marks_checkpoints_restarts_and_skipped_steps(whole):
    for chart in whole[1].charts.values():
        marks = {kind: chart.marks(kind) for kind in ("checkpoint", "best", "restart", "skipped")}
        assert marks == {"checkpoint": [5, 20], "best": [15], "restart": [10, 15], "skipped": [13]}


def test_the_facts_sum_the_run_up(whole):
    expected = {"Last step": "20", "Lowest evaluation loss": "1.25 at step 15", "Tokens": "30,000"}
    expected |= {"Time in steps": "0:02:00", "Checkpoints here": "15, 20", "Restarts from": "10, 15"}
    assert expected.items() <= whole[1].facts.items() and not whole[1].warnings
    assert "best checkpoint (step 15, by eval_bleu)" in whole[1].source


def test_the_page_refers_to_nothing_outside_itself(whole):
    root = whole[1].root
    assert not root.xpath("//script | //link | //img | //image | //iframe | //object | //a")
    values = [value for element in root.iter() for name, value in element.items() if not name.startswith("xmlns")]
    styles = " ".join([*values, *(style.text for style in root.iter("style"))])
    targets = re.findall(r"url\((.*?)\)", styles) + root.xpath("//@*[contains(name(), 'href') or name() = 'src']")
    assert targets and set(targets) <= {f"#{name}" for name in root.xpath("//@id")}
    assert "//" not in styles and "@import" not in styles


def test_users_text_stays_text(whole):
    page = whole[1]
    assert page.root.xpath("//h1")[0].text == "<b>run & co"
    assert page.tables[f"Step 20, {MARKUP}"][1] == [MARKUP, " two\n  lines", MARKUP]
    assert page.tables[f"Step 5, {MARKUP}"][1][2] == ""


def test_a_long_run_is_condensed_without_losing_a_spike(tmp_path):
    losses = np.random.default_rng(0).uniform(2, 3, 100_000)
    losses[[777, 54_321]] = 0.5, 9
    rows = [dict(step=step, loss=loss, save_seconds=0.1) for step, loss in enumerate(losses.tolist(), 1)]
    write_rows(tmp_path / "metrics.jsonl", rows)
    write_rows(tmp_path / "samples.jsonl", [dict(step=step, answer="a") for step in range(30) for _ in range(60)])
    page = report(tmp_path)
    steps, means = page.charts["Loss"].curve().T
    assert len(steps) > 300  # matplotlib leaves out a point that lies on the line between its neighbours
    np.testing.assert_allclose(means, losses.reshape(400, 250).mean(axis=1)[(steps // 250).astype(int)], rtol=1e-4)
    assert page.charts["Loss"].band() == pytest.approx((0.5, 9), rel=1e-4)
    assert len(page.source) < 300_000 and "500 of the 1,800 answers" in page.source
    assert list(page.tables)[::9] == ["Step 29", "Step 0"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved(encoding, tmp_path):
    text = '{"step": 2, "loss": 5}\r\n\r\n{"step": 1, "loss": 3.5}\r\n{"step": 2, "loss": 2.5}'
    (tmp_path / "metrics.jsonl").write_bytes(text.encode(encoding))
    assert read(tmp_path) == ([(1, 3.5), (2, 2.5)], [])


@pytest.mark.parametrize(
    "line",
    [b'{"step": 2, "lo', b"\0" * 99, b"\xff\xfe{", b"[1]", b"[" * 10**5, b'{"loss": 1}', b'{"step": true}']
    + [b'{"step": %s, "loss": 1}' % step for step in (b"-1", b"1.5", b"9" * 30, b"9" * 5000)],
    ids=lambda line: repr(line[:20]),
)
def test_a_line_that_is_no_row_is_counted(line, tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1, "loss": 3}\n%s\n{"step": 3, "loss": 2}\n%s' % (line, line))
    values, (note,) = read(tmp_path)
    assert values == [(1, 3), (3, 2)] and "2 lines" in note and "The first is line 2" in note


def test_odd_values_and_a_damaged_checkpoint_are_left_out_and_named(tmp_path, capsys):
    losses = [3, None, math.nan, math.inf, 10**400, 1e308, "2.5", [1], -1e99, 1e99]
    rows = [dict(step=step, loss=loss, lr=0, tokens=5, step_seconds=0) for step, loss in enumerate(losses, 1)]
    write_rows(tmp_path / "metrics.jsonl", rows)
    write_rows(tmp_path / "samples.jsonl", [dict(step=1, prompt="\ud800", answer=7)])
    write_checkpoint(tmp_path, 1)
    (tmp_path / "checkpoint-1" / MANIFEST).write_text("{")
    page = report(tmp_path)
    assert read(tmp_path)[0] == [(1, 3), (9, -1e99), (10, 1e99)]
    assert page.tables["Step 1"][1] == [r"\ud800", "", "7"]
    not_numbers, damaged = page.warnings
    assert "['loss']" in not_numbers and "checkpoint-1 is damaged" in damaged
    assert capsys.readouterr().out.splitlines() == [*page.warnings, f"Wrote {tmp_path / 'report.html'}"]


def test_a_run_of_an_earlier_release_gets_its_speed_from_tokens_and_seconds(tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [dict(step=1, tokens=300, step_seconds=1.5)])
    assert read(tmp_path, "tokens_per_second") == ([(1, 200)], [])


@pytest.mark.parametrize("rows, charts", [([], []), ([dict(step=1, loss=2.0)], ["Loss"])])
def test_a_run_that_has_just_begun(rows, charts, tmp_path):
    write_rows(tmp_path / "run" / "metrics.jsonl", rows)
    assert cli.main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "new" / "a.html")]) == 0
    assert list(Page(tmp_path / "new" / "a.html").charts) == charts


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["absent"], "absent does not exist"),
        (["empty"], "has no metrics.jsonl"),
        (["run/metrics.jsonl"], "Name the folder itself: run"),
        (["s3://bucket/run"], "is a local folder"),
        ([""], "cannot be empty"),
        (["table"], "has no row of a run"),
        (["run", "--output", "run/metrics.jsonl"], "must end in .html"),
        (["run", "--output", "run/metrics.jsonl/a.html"], "Cannot write"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "run" / "metrics.jsonl", [dict(step=1)])
    write_rows(tmp_path / "table" / "metrics.jsonl", ["step,loss"])
    (tmp_path / "empty").mkdir()
    assert cli.main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and (tmp_path / "run" / "metrics.jsonl").read_text() == '{"step": 1}\n'
