"""A real run's checkpoint as the source of `export`."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from pipetune.checkpoint.conversion import export
from pipetune.general_util.errors import UserError
from support import ranks, stored, tiny
from support.stored import assert_same_bits


@pytest.fixture(scope="module")
def run(untied, token_file, tmp_path_factory):
    """An fp32 model in an older converter's files, trained in bf16: final/ holds the masters."""
    folder = tmp_path_factory.mktemp("exported")
    return ranks.train(
        2,
        model_name_or_path=stored.as_older_layer_files(untied, folder / "model"),
        train_file=token_file,
        output_dir=folder / "run",
        cache_dir=folder / "cache",
        extended_vocab=["<new>"],
        precision="bf16",
        max_seq_length=32,
        global_batch_size=2,
        max_steps=1,
    ).output_dir


def test_an_export_has_the_trained_weights_and_no_training_state(run, tmp_path):
    export(run / "checkpoint-1", tmp_path / "model")
    final = stored.parameters(run / "final")
    assert_same_bits(stored.parameters(tmp_path / "model"), {name: final[name].bfloat16() for name in final})
    assert {path.name for path in (tmp_path / "model").iterdir()} == {
        path.name for path in (run / "final").iterdir()
    } - {"manifest.json"}
    assert AutoTokenizer.from_pretrained(tmp_path / "model").encode("<new>") == [tiny.VOCAB_SIZE]


def test_a_wider_export_from_s3_has_the_masters(run, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPETUNE_S3_MOVER", "boto3")
    export(s3.put_folder(run / "checkpoint-1", "run/checkpoint-1"), tmp_path / "model", dtype="fp32")
    final = stored.parameters(run / "final")
    assert not any(torch.equal(tensor, tensor.bfloat16().float()) for tensor in final.values())
    assert_same_bits(stored.parameters(tmp_path / "model"), final)


def test_a_runs_folder_and_a_checkpoint_without_its_manifest_are_refused(run, tmp_path):
    with pytest.raises(UserError, match=r"run's folder, not a model\. It holds final, checkpoint-1"):
        export(run, tmp_path / "model")
    copy = shutil.copytree(run / "checkpoint-1", tmp_path / "checkpoint-1")
    shutil.rmtree(copy / "optimizer")
    export(copy, tmp_path / "weights alone")
    (copy / "manifest.json").unlink()
    with pytest.raises(UserError, match="incomplete checkpoint"):
        export(copy, tmp_path / "model")
