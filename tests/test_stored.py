"""What released versions wrote still opens. The samples in tests/stored are never rewritten."""

import shutil
from pathlib import Path

import pytest
import torch

from support.ranks import train
from support.reference import assert_same_metrics, assert_same_update, stored_tensors, train_plainly

VERSIONS = sorted((Path(__file__).parent / "stored").glob("version-*"))
# Each checkpoint was saved by two stages, after step 2 of a run with these settings.
SETTINGS = dict(max_seq_length=32, global_batch_size=4, max_steps=5, learning_rate=0.01, adam_epsilon=1e-2)
DPO_LORA = dict(objective="dpo", lora=dict(rank=2, targets=["q_proj"]))


@pytest.mark.parametrize("sample", VERSIONS, ids=lambda sample: sample.name)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 4 * torch.finfo(torch.bfloat16).eps)])
def test_a_stored_run_goes_on(sample, precision, tolerance, tmp_path):
    settings = SETTINGS | dict(model_name_or_path=sample / "shards", train_file=sample / "train.jsonl")
    settings |= dict(output_dir=shutil.copytree(sample / precision, tmp_path / "run"), cache_dir=tmp_path / "cache")
    result = train(1, precision=precision, **settings)
    assert "Resuming from" in result.output
    reference = train_plainly(settings)
    assert_same_metrics(result.metrics, reference, tolerance)
    assert_same_update(tmp_path / "run/final", reference, tolerance)


@pytest.mark.parametrize("sample", VERSIONS, ids=lambda sample: sample.name)
def test_a_stored_dpo_run_of_an_adapter_goes_on(sample, tmp_path):
    settings = SETTINGS | DPO_LORA | dict(model_name_or_path=sample / "shards", cache_dir=tmp_path / "cache")
    settings["train_file"] = sample / "dpo-lora/pairs.jsonl"
    resumed = train(1, output_dir=shutil.copytree(sample / "dpo-lora/run", tmp_path / "run"), **settings)
    assert "Resuming from" in resumed.output and "reference" not in resumed.output
    unbroken = train(1, output_dir=tmp_path / "unbroken", **settings)
    torch.testing.assert_close(*(stored_tensors(result.output_dir / "final") for result in (resumed, unbroken)))


def test_there_is_a_sample_of_each_version():
    from pipetune.checkpoint.manifest import FORMAT_VERSION

    assert [sample.name for sample in VERSIONS] == [f"version-{number + 1}" for number in range(FORMAT_VERSION)]
