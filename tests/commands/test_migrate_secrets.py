"""No secret reaches what `migrate` prints."""

from pathlib import Path

import pytest

from pipetune.commands import main as cli
from pipetune.general_util.config.loading import load_config

SECRET = "s3cr3tValue0123456789"
HUB_TOKEN = "hf_" + (SECRET * 2)[:34]
HOOK = "num_stages: 2\ncallbacks: [{_target_: own.Notify, %s}]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("FROM_THE_SHELL", SECRET)


def printed(text, capfd):
    Path("theirs.yaml").write_text(text)
    status = cli.main(["migrate", "theirs.yaml"])
    return status, *capfd.readouterr()


@pytest.mark.parametrize(
    "text",
    [
        f"hub_token: {SECRET}",
        f"hub_token: {SECRET}\nrun_name: x-${{hub_token}}",
        f"hub_token: {SECRET}\nnum_stages: 2\nexp_notes: ${{hub_token}}",
        f"hub_token: {SECRET}\nrun_name: with {SECRET} inside",
        f"hub_token: ${{oc.env:ABSENT,{SECRET}}}\nrun_name: ${{hub_token}}",
        f"mine: {SECRET}\nhub_token: ${{mine}}\nrun_name: ${{mine}}",
        f"login: {{password: {SECRET}, user: me}}\nrun_name: ${{login.user}}\nlr: 1",
        f"env: {{WANDB_API_KEY: {SECRET}}}\noutput_dir: ${{env.WANDB_API_KEY}}",
        f"swanlab_api_key: {SECRET}\nms_hub_token: {SECRET}\ncomet_api_key: {SECRET}\nstage: sft",
        f"base_model: https://me:{SECRET}@example.invalid/m",
        f"datasets: [{{path: 'https://example.invalid/d.jsonl?sig={SECRET}', token: x}}]",
        f"dataset: https://{SECRET}@example.invalid/d.jsonl",
        f"deepspeed: {{wandb: {{apiKey: {SECRET}}}}}",
        f"overrides_of_model_config: {{token: {SECRET}}}",
        f"run_name: {HUB_TOKEN}",
        f"lr: 1\nseed: {HUB_TOKEN}",
        f"stage: {HUB_TOKEN}",
        HOOK % f"headers: {{Authorization: Bearer {SECRET}}}",
        HOOK % f"slack_webhook_url: 'https://example.invalid/{SECRET}'",
        HOOK % f"key: {SECRET}",
        "datasets: [{path: 's3://bucket/${oc.env:FROM_THE_SHELL}/d.jsonl'}]",
        "lr: ${oc.env:FROM_THE_SHELL}",
        "lr: ${FROM_THE_SHELL}",
        "deepspeed: ${oc.env:FROM_THE_SHELL}",
        f"hub_token: !{SECRET}",
        f"hub_token: *{SECRET}",
    ],
)
def test_a_secret_is_in_neither_the_config_nor_a_message(text, capfd):
    _, out, messages = printed(text, capfd)
    assert out + messages and SECRET.lower() not in "".join((out + messages).lower().split())


def test_a_secret_that_the_run_needs_comes_from_the_environment(capfd, monkeypatch):
    status, out, messages = printed(HOOK % f"api_key: {SECRET}, stop_token: END, text_key: body", capfd)
    assert status == 0 and "CALLBACKS_0_API_KEY" in messages
    assert printed(out, capfd) == (0, out, "")
    Path("ours.yaml").write_text(out)
    monkeypatch.setenv("CALLBACKS_0_API_KEY", SECRET)
    assert load_config(file="ours.yaml").callbacks == [
        {"_target_": "own.Notify", "api_key": SECRET, "stop_token": "END", "text_key": "body"}
    ]


def test_a_vocabulary_s_tokens_and_a_revision_are_no_secrets(capfd):
    _, out, _ = printed("dataset_name: hf://datasets/a/b@main\neos_token: endoftext\ntokens: [mytoken]", capfd)
    assert "oc.env" not in out and all(word in out for word in ("b@main", "endoftext", "mytoken"))
