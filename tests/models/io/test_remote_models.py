"""Models on the hub and on S3: the same parameters, and only the files that are needed."""

import json

import pytest
import torch
from huggingface_hub import constants

from pipetune.checkpoint.conversion import convert
from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.models.arch.param_names import HEAD, INDEX
from support import stored
from support.hub import serving
from support.stored import assert_same_bits, read_all

LAYER = 3


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "hub-cache", monkeypatch) as server:
        yield server


@pytest.fixture
def opened(tmp_path):
    return lambda name, **rest: open_model(config_from(model_name_or_path=name, cache_dir=tmp_path / "cache", **rest))


@pytest.fixture(scope="module")
def sharded(untied, tmp_path_factory):
    folder = stored.as_sharded(untied, tmp_path_factory.mktemp("sharded") / "model")
    (folder / "original").mkdir()
    for unneeded in ("pytorch_model.bin", "original/consolidated.00.pth", "README.md"):
        (folder / unneeded).write_text("not to be fetched")
    return folder


def check_fetches(opened, name, folder, fetched):
    holders = json.loads((folder / INDEX).read_text())["weight_map"]
    source = opened(name)
    small = fetched()
    assert all(file.endswith((".json", ".jinja")) for file in small)
    for parameter in source.shapes(LAYER):
        source.read(parameter)
    needed = {holders[parameter] for parameter in source.shapes(LAYER)}
    assert fetched() - small == needed < set(holders.values())
    assert_same_bits(read_all(source), stored.stored(folder))
    assert fetched() - small == set(holders.values())


def test_a_layer_needs_only_its_own_files_from_the_hub(hub, opened, sharded):
    check_fetches(opened, hub.publish("owner/model", sharded), sharded, lambda: set(hub.downloads))
    assert len(hub.downloads) == len(set(hub.downloads))


def test_a_layer_needs_only_its_own_files_from_s3(s3, mover, opened, sharded, tmp_path):
    address = s3.put_folder(sharded, "a [model] *?")
    check_fetches(opened, address, sharded, lambda: {path.name for path in tmp_path.glob("cache/models/s3/*/[!.]*")})


@pytest.mark.parametrize("layout", [stored.as_bin, stored.as_sharded_bin, stored.as_older_layer_files])
def test_pickled_weights_on_the_hub_and_on_s3(hub, s3, opened, tied, layout, tmp_path):
    folder = layout(tied, tmp_path / "model")
    for name in (hub.publish("owner/model", folder), s3.put_folder(folder, "model") + "/"):
        assert_same_bits(read_all(opened(name)), stored.parameters(tied))


def test_from_scratch_fetches_no_weights(hub, opened, untied):
    read_all(opened(hub.publish("owner/model", untied), from_scratch=True))
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


def test_a_revision_is_chosen_once(hub, opened, tied, untied):
    hub.publish("owner/model", untied)
    hub.publish("owner/model", tied, "v2")
    assert_same_bits(read_all(opened("owner/model@v2")), stored.parameters(tied))
    source = opened("owner/model")
    hub.publish("owner/model", tied)
    assert_same_bits(read_all(source), stored.parameters(untied))


def test_a_host_starts_again_offline_with_the_files_that_it_needed(hub, opened, sharded, monkeypatch):
    source = opened(hub.publish("owner/model", sharded))
    expected = source.read(HEAD)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = opened("owner/model")
    assert torch.equal(source.read(HEAD), expected)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        read_all(source)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        opened("owner/other")


def test_the_hubs_refusals_name_the_remedy(hub, opened, untied):
    hub.gated.add(hub.publish("owner/gated", untied))
    for name, words in [
        ("owner/absent", "neither a folder nor a model on the hub"),
        ("owner/gated@v9", "revision"),
        ("owner/gated", "is gated.*HF_TOKEN"),
    ]:
        with pytest.raises(UserError, match=words):
            opened(name)


def test_a_model_replaced_on_s3_is_fetched_again(s3, opened, untied, tmp_path):
    address = s3.put_folder(untied, "model")
    read_all(opened(address))
    doubled = {name: tensor * 2 for name, tensor in stored.stored(untied).items()}
    s3.put_folder(stored.with_tensors(untied, tmp_path / "doubled", doubled), "model")
    assert_same_bits(read_all(opened(address)), doubled)


def test_a_model_replaced_while_it_is_read_is_an_error(s3, opened, untied, tied):
    source = opened(s3.put_folder(untied, "model"))
    s3.put_folder(tied, "model")
    with pytest.raises(PipetuneError, match="was replaced"):
        source.read(HEAD)


def test_shards_on_s3_are_checked_against_their_manifest(s3, opened, untied, tmp_path):
    convert(untied, tmp_path / "shards")
    stored.flip_last_byte(tmp_path / "shards" / "model-00008-of-00008.safetensors")
    with pytest.raises(UserError, match=r"model-00008-of-00008\.safetensors does not match its checksum"):
        opened(s3.put_folder(tmp_path / "shards", "shards")).read(HEAD)


def test_an_outage_is_not_taken_for_a_missing_model(s3, opened, monkeypatch):
    with pytest.raises(UserError, match="is empty"):
        opened(f"{s3.address}/absent")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("PIPETUNE_S3_PATIENCE", "0")
    with s3.outage(), pytest.raises(PipetuneError, match="Cannot list") as error:
        opened(f"{s3.address}/absent")
    assert not isinstance(error.value, UserError)
