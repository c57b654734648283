"""The `pipetune` command, short of starting ranks."""

import json
import signal
import sys

import pytest
import torch
import yaml

from pipetune.commands import main as cli
from pipetune.general_util.config.loading import config_from
from pipetune.launch.supervisor import attempt
from pipetune.launch.supervisor.hostfile import Host, read_hostfile
from support.commands import BIN, Command
from support.reference import load_model, stored_tensors

RUN = ["model_name_or_path=m", "train_file=t", "output_dir=o"]


@pytest.fixture
def pipetune(capfd, tmp_path, monkeypatch):
    def run(*arguments, status=0):
        assert cli.main(list(map(str, arguments))) == status
        printed = capfd.readouterr()
        return printed.err if status else printed.out

    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def imports_of(*arguments, status):
    output = Command(sys.executable, "-X", "importtime", BIN / "pipetune", *arguments).ends_with(status)
    return {line.rpartition("|")[2].strip() for line in output.splitlines()}


@pytest.mark.parametrize("arguments, status", [(["--help"], 0), (["train", "--help"], 0), (["train", "sead=1"], 2)])
def test_help_and_config_errors_wait_for_no_heavy_import(arguments, status):
    modules = imports_of(*arguments, status=status)
    assert "pipetune.commands.main" in modules and not modules & {"torch", "deepspeed", "transformers"}


@pytest.mark.slow
def test_data_does_not_import_deepspeed(tied, token_file, tmp_path):
    settings = [f"model_name_or_path={tied}", f"train_file={token_file}", f"cache_dir={tmp_path}"]
    modules = imports_of("data", *settings, status=0)
    assert "pipetune.commands.data" in modules and "deepspeed" not in modules


def test_data_prints_only_the_examples_as_json_lines(pipetune, tied, token_file):
    output = pipetune("data", f"model_name_or_path={tied}", "--jsonl", f"train_file={token_file}", "cache_dir=cache")
    assert list(map(json.loads, output.splitlines())) == list(map(json.loads, token_file.read_text().splitlines()))


def test_convert_and_export_take_their_options(pipetune, untied, tmp_path):
    pipetune("convert", untied, "shards", "--format", "deepspeed")
    assert list((tmp_path / "shards").rglob("layer_00*.pt"))
    pipetune("export", "shards", "model")
    torch.testing.assert_close(stored_tensors(tmp_path / "model"), stored_tensors(untied), rtol=0, atol=0)

    assert "--overwrite" in pipetune("convert", untied, "shards", status=2)
    pipetune("convert", untied, "shards", "--overwrite", "--dtype", "bf16", "--extended-vocab", "[<|a|>,<|b|>]")
    assert {tensor.dtype for tensor in stored_tensors(tmp_path / "shards").values()} == {torch.bfloat16}
    assert load_model(tmp_path / "shards").config.vocab_size >= load_model(untied).config.vocab_size + 2


def test_list_keys_can_be_given_back_as_a_config(pipetune, tmp_path):
    (tmp_path / "all.yaml").write_text(pipetune("train", "--list-keys"))
    assert "model_name_or_path is not set" in pipetune("train", "--config", "all.yaml", status=2)


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["trian"], "invalid choice"),
        (["train", *RUN[:2]], "output_dir is not set"),
        (["train", *RUN, "--nproc", "0"], "--nproc: needs a whole number"),
        (["train", *RUN, "--nproc", "2", "--hostfile", "f"], "not allowed with"),
        (["train", *RUN, "--lerning-rate", "1"], "Did you mean learning_rate?"),
        (["train", *RUN, "--seed"], "--seed needs a value"),
        (["train", *RUN, "-x"], "-x is not an option"),
        (["train", *RUN, "a.yaml", "--config", "b.yaml"], "one config file, not b.yaml and a.yaml"),
        (["eval", *RUN, "-m"], "-m sweeps over training runs"),
        (["train", *RUN, "--hostfile", "absent"], "Cannot read the hostfile absent"),
        (["train", *RUN, "--hostfile", ""], "cannot be empty"),
        (["train", *RUN, "--env", "TOKEN=hidden"], "--env TOKEN: give the name"),
        (["export", "a", "b", "c"], "unrecognized arguments: c"),
    ],
)
def test_a_mistake_gets_one_line(pipetune, arguments, words):
    (line,) = pipetune(*arguments, status=2).splitlines()
    assert line.startswith("error: ") and words in line and "hidden" not in line


def test_settings_may_come_as_options_and_as_a_bare_file(pipetune, tmp_path):
    (tmp_path / "lr=1").mkdir()
    (tmp_path / "lr=1" / "run.yaml").write_text("seed: 7\npacking: false\nmax_steps: 1")
    words = [
        "--learning_rate",
        "1e-5",
        "lr=1/run.yaml",
        "--packing",
        "max_steps=3",
        "--lora.rank=4",
        "--exp-name",
        "a b",
    ]
    shown = yaml.safe_load(pipetune("train", *words, "ds_cfg=d.yaml", "--cfg", "job"))
    expected = dict(learning_rate=1e-5, seed=7, packing=True, max_steps=3, exp_name="a b", ds_cfg="d.yaml")
    assert shown == config_from(lora={"rank": 4}, **expected).model_dump()


def test_a_path_that_looks_like_an_interpolation_is_refused(capfd):
    assert cli.main(["train", "output_dir=runs/${exp_name}", "exp_notes=${x}", "--cfg", "job"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("error: output_dir is") and "defaults: [_self_]" in line


def test_hosts_are_compared_by_gpus_and_code():
    ours = {"pipetune": "0.1.0 (code 1)", "torch": "2"}

    def problems(slots, gpus, **versions):
        report = {"problems": [], "gpus": gpus, "versions": ours | versions}
        return attempt.compare(Host("b", slots), report, Host("a", 8), {"gpus": 8, "versions": ours}, ours["pipetune"])

    assert problems(8, 8) == problems(4, 8) == []
    assert "b has 4 GPUs, too few for 8 ranks" in problems(8, 4)[0]
    assert "b has 0 GPUs, but a has 8" in problems(8, 0)[0]
    assert "b has pipetune 0.1.0 (code 2), but this host has" in problems(8, 8, pipetune="0.1.0 (code 2)")[0]


def test_the_sigterm_that_follows_a_ranks_death_at_start_up_is_no_stop():
    ending = attempt._Ending(["a"])
    ending.hear("a", {"kind": "job_result", "agreed": False, "result": {"status": 75, "message": "Stopped by SIGTERM"}})
    assert ending.result(asked_to_stop=False).status == 75
    ending.hear("a", {"kind": "exited", "trouble": "No module named torch"})
    assert ending.result(asked_to_stop=False) == attempt.JobResult(1, "No module named torch")
    assert ending.result(asked_to_stop=True).status == 75


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_may_come_from_any_editor(tmp_path, encoding):
    text = "# nodes\r\n\r\n  node-1.lan\tslots=8  # first\r\nme@10.0.0.2 slots = 4"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert read_hostfile(tmp_path / "hosts") == [Host("node-1.lan", 8), Host("me@10.0.0.2", 4)]


@pytest.mark.parametrize(
    "text, words",
    [
        ("# none", "lists no host"),
        ("a slots=1\nb", "line 2"),
        ("a slots=0", "at least 1"),
        ("a slots=1.5", "line 1"),
        ("-a slots=1", "line 1"),
        ("a slots=1\na slots=2", "a is listed twice"),
    ],
)
def test_a_bad_hostfile_is_refused(tmp_path, text, words):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(cli.UserError, match=words):
        read_hostfile(tmp_path / "hosts")
