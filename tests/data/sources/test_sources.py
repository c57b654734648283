"""Where files come from: folders, globs, S3 and the hub."""

import glob
import gzip
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
from huggingface_hub import constants

from pipetune.data.sources.local import matches_glob
from pipetune.data.sources.resolve import find_sources
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.remote import hub_http
from pipetune.general_util.remote.s3 import S3Folder
from support.files import jsonl, notes_of, rows_in
from support.hub import SILENCE, serving, use_hub_in_datasets
from support.rows import chat, open_rows, texts_of
from support.s3 import SLOW_DOWN, first_times, retry_quickly

FOLDER = {
    "b.jsonl": jsonl([{"text": "b"}]),
    "a.csv": "text\na\n",
    "[odd] name.json": '[{"text": "odd"}]',
    "deep/c.jsonl.gz": gzip.compress(jsonl([{"text": "c"}]).encode()),
    "deep/license_plates.jsonl": jsonl([{"text": "plates"}]),
    "README.md": "About",
    "LICENSE-MIT.txt": "Permission",
    "picture.png": "?",
    ".cache/d.jsonl": "?",
    "._b.jsonl": "?",
}
PATTERNS = {
    "": ["odd", "a", "b", "c", "plates"],
    "/deep/": ["c", "plates"],
    "/b.jsonl": ["b"],
    "/[odd] name.json": ["odd"],
    "/**/?.jsonl*": ["b", "c"],
    "/[a-bL]*": ["a", "b"],
}


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def find(tmp_path):
    return lambda patterns, key="train_file": find_sources(key, patterns, str(tmp_path / "cache"))


def texts(sources):
    return [row["text"] for row in rows_in(sources)]


def check_patterns(find, root):
    for pattern, expected in PATTERNS.items():
        assert texts(find(root + pattern)) == expected, pattern
    assert texts(find([f"{root}/b.jsonl", f"{root}/[ab].*"])) == ["b", "a", "b"]
    assert find(f"{root}/deep")[0].place(1) == f"{root}/deep/c.jsonl.gz, line 1"
    assert all(name in notes_of(find(root)) for name in ("README.md", "LICENSE-MIT.txt", "picture.png", ".cache"))
    with pytest.raises(UserError, match=r"no (file|object) matches .*b\.json\b"):
        find(f"{root}/b.json")
    with pytest.raises(UserError, match=r"has no data file.*README\.md"):
        find(f"{root}/R*")


def test_files_folders_and_globs(tmp_path, find):
    folder = lay_out(tmp_path / "data", FOLDER)
    (folder / "deep/back").symlink_to(folder / "deep")
    os.mkfifo(folder / "pipe.jsonl")
    assert texts(find(str(folder))) == PATTERNS[""]
    with pytest.raises(UserError, match="is a pipe"):
        find(f"{folder}/*.jsonl")
    (folder / "deep/back").unlink()
    check_patterns(find, str(folder))


def test_a_folder_that_seems_to_hold_more_than_was_meant_is_read_only_through_a_glob(tmp_path, find):
    folder = lay_out(tmp_path / "data", dict.fromkeys(["train.jsonl", "test.jsonl"], "") | {"todo.txt": "Clean up"})
    with pytest.raises(UserError, match=rf"several splits: 'test.jsonl' would be read.*'{folder}/\*\*'"):
        find(str(folder))
    assert len(everything := find(f"{folder}/**")) == 3
    assert "1 plain text file" in notes_of(everything) and "train.jsonl is empty" in notes_of(everything)
    assert "same rows" not in notes_of(everything)
    (folder / "test.jsonl").unlink()
    lay_out(folder, {"train.CSV.gz": gzip.compress(b"text\na\n")})
    with pytest.raises(UserError, match=r"same rows in several formats: 'train.CSV.gz', 'train.jsonl'"):
        find(str(folder))
    assert "several formats, and all are read" in notes_of(find(f"{folder}/**"))


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ([], "empty list"),
        ("https://user:secret@127.0.0.1/a.jsonl", "^train_file: https:// is not a local file[^@]*$"),
        ("s3://", "not an S3 address"),
        ("hf:", "Write hf:OWNER/NAME"),
        ("hf:owner/name/a.jsonl", "Write hf:OWNER/NAME"),
    ],
)
def test_a_source_that_cannot_be_read_is_named(find, patterns, message):
    with pytest.raises(UserError, match=message):
        find(patterns)


@pytest.mark.parametrize("pattern", ["*", "**", "*/*", "**/*.jsonl", "deep/**", ".*", ".cache/*", "[!a]*", "*/**/c*"])
def test_a_glob_on_s3_matches_what_it_would_on_a_disk(tmp_path, pattern):
    on_disk = set(glob.glob(pattern, root_dir=lay_out(tmp_path, FOLDER), recursive=True)) & set(FOLDER)
    assert {name for name in FOLDER if matches_glob(name.split("/"), pattern.split("/"))} == on_disk != set()


@pytest.mark.slow
def test_objects_prefixes_and_globs(tmp_path, find, s3, mover):
    s3.put("data/deep/", b"")
    s3.put("data-2/other.jsonl", b"?")
    check_patterns(find, s3.put_folder(lay_out(tmp_path / "data", FOLDER), "data"))


def test_an_object_is_fetched_once_and_again_when_it_changes(find, s3, monkeypatch):
    fetched, download = [], S3Folder.download
    monkeypatch.setattr(S3Folder, "download", lambda *given: fetched.extend(given[1]) or download(*given))
    for name in "ab":
        s3.put(f"{name}.jsonl", jsonl([{"text": name}]))
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(lambda _: texts(find(s3.address)), range(3))) == [["a", "b"]] * 3
    s3.put("b.jsonl", jsonl([{"text": "c"}]))
    assert texts(find(s3.address)) == ["a", "c"]
    assert sorted(fetched) == ["a.jsonl", "b.jsonl", "b.jsonl"]


@pytest.mark.parametrize("words", [["list-type"], ["GET", "/b.jsonl"]])
def test_data_on_s3_outlasts_throttling(find, s3, mover, monkeypatch, words):
    retry_quickly(monkeypatch)
    for name in "ab":
        s3.put(f"{name}.jsonl", jsonl([{"text": name}]))
    s3.link.intercept = first_times(2, words, SLOW_DOWN)
    assert texts(find(s3.address)) == ["a", "b"]
    assert len(s3.link.intercept.refused) == 2


def test_objects_that_arrived_before_a_failure_stay_in_the_cache(find, s3, mover, monkeypatch):
    retry_quickly(monkeypatch)
    monkeypatch.setenv("PIPETUNE_S3_PATIENCE", "0")
    for name in "ab":
        s3.put(f"{name}.jsonl", jsonl([{"text": name}]))
    s3.link.intercept = first_times(99, ["GET", "/b.jsonl"], SLOW_DOWN)
    with pytest.raises(PipetuneError, match="SlowDown"):
        find(s3.address)
    s3.link.intercept = first_times(99, ["GET", "/a.jsonl"], SLOW_DOWN)
    assert texts(find(s3.address)) == ["a", "b"]


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train*}
  - {split: test, path: main/test*}
- config_name: short
  data_files:
  - {split: train, path: short/*}
---
"""
REPOSITORY = {
    "README.md": CARD,
    "main/train-1.csv": "text\nNA\n",
    "main/train-2.csv": "text\n1.50\n",
    "main/test.csv": "text\nheld out\n",
    "short/rows.csv": "text\nshort\n",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "hub-cache", monkeypatch) as server:
        use_hub_in_datasets(server.address, monkeypatch.setattr)
        server.publish("datasets/owner/set", lay_out(tmp_path / "repository", REPOSITORY))
        yield server


def test_configs_and_splits_on_the_hub(hub, find):
    assert texts(find("hf:owner/set:main")) == ["NA", "1.50"]
    assert "main/test.csv" not in hub.downloads
    held_out = find("hf:owner/set:main", "eval_file")
    assert texts(held_out) == ["held out"] and "is hf:owner/set:main:test" in notes_of(held_out)
    assert held_out[0].place(2) == "hf:owner/set/main/test.csv, line 2"
    assert texts(find("hf:owner/set:short:train", "eval_file")) == ["short"]


@pytest.mark.parametrize(
    ("key", "address", "message"),
    [
        ("eval_file", "hf:owner/set:short", "meant for evaluation. Its splits are train.*eval_fraction"),
        ("train_file", "hf:owner/set", "has the configs main, short. Choose one, as in hf:owner/set:main"),
        ("train_file", "hf:owner/set:long:train", "no config 'long'. Its configs are main, short"),
        ("train_file", "hf:owner/set:main:dev", "split 'dev'. Its splits are train, test"),
        ("train_file", "hf:owner/set@v9:main", "a revision that the hub does not have"),
        ("train_file", "hf:owner/other", "neither a folder nor a data set on the hub"),
        ("train_file", "hf:owner/gated", "gated.*HF_TOKEN"),
    ],
)
def test_what_the_hub_lacks_is_named(tmp_path, hub, find, key, address, message):
    hub.gated.add(hub.publish("datasets/owner/gated", tmp_path / "repository"))
    with pytest.raises(UserError, match=message):
        find(address, key)


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        (["/api/datasets/owner/set"], (429, {})),
        (["/tree/"], (429, {})),
        (["/tree/"], SILENCE),
        (["GET", "README.md"], (503, {})),
        (["GET", "train-2.csv"], (503, {})),
    ],
)
def test_a_data_set_outlasts_a_faltering_hub(hub, find, monkeypatch, words, refusal):
    retry_quickly(monkeypatch)
    if refusal == SILENCE:
        monkeypatch.setattr(hub_http, "TIMEOUT_SECONDS", 0.5)
    hub.intercept = first_times(1, words, refusal)
    assert texts(find("hf:owner/set:main")) == ["NA", "1.50"]
    assert hub.intercept.refused


def test_a_card_that_cannot_be_fetched_is_neither_missing_nor_a_users_mistake(hub, find, monkeypatch):
    monkeypatch.setenv("PIPETUNE_S3_PATIENCE", "0")
    hub.intercept = first_times(99, ["README.md"], (507, {}))  # a status that the library does not retry by itself
    with pytest.raises(PipetuneError, match="the hub is busy") as caught:
        find("hf:owner/set:main")
    assert not isinstance(caught.value, UserError)
    hub.intercept = lambda method, path: None
    assert texts(find("hf:owner/set:main")) == ["NA", "1.50"]


def test_a_new_commit_is_followed_and_a_revision_is_kept(tmp_path, hub, find):
    for revision, text in (("v1", "old"), ("main", "old"), ("main", "new")):
        folder = lay_out(tmp_path / "plain", {"data/train_sft.jsonl": jsonl([{"text": text}])})
        hub.publish("datasets/owner/plain", folder, revision)
        assert texts(find(f"hf:owner/plain@{revision}")) == [text]
    assert texts(find("hf:owner/plain@v1:train")) == ["old"]


def test_a_warm_start_needs_neither_the_hub_nor_datasets(tmp_path, hub, find):
    paths = [str(source.path) for source in find("hf:owner/set:main")]
    script = (
        "import sys; from pipetune.data.sources.resolve import find_sources\n"
        "for source in find_sources('train_file', 'hf:owner/set:main', sys.argv[1]): print(source.path)\n"
        "assert not {'datasets', 'pyarrow', 'torch'} & set(sys.modules)"
    )
    offline = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "cache"], env=os.environ | offline)
    assert output.decode().splitlines() == paths


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "one\ntwo\n", "test.txt": "three\n"},
        {
            "README.md": "---\nconfigs:\n- {config_name: default, data_files: a.csv, column_names: [text]}\n---\n",
            "a.csv": "one\ntwo\n",
        },
    ],
)
def test_what_only_datasets_can_read_is_read_by_it(tmp_path, hub, find, files):
    folder = lay_out(tmp_path / "other", files)
    hub.publish("datasets/owner/other", folder)
    expected = datasets.load_dataset(str(folder), split="train", cache_dir=tmp_path / "theirs").to_list()
    assert rows_in(find("hf:owner/other")) == rows_in(find(f"hf:{folder}")) == expected
    assert expected == [{"text": "one"}, {"text": "two"}]


def test_a_local_repository_is_read_again_when_it_changes(tmp_path, find):
    folder = lay_out(tmp_path / "local", REPOSITORY)
    assert texts(find(f"hf:{folder}:short")) == ["short"]
    lay_out(folder, {"short/yet-more.csv": "text\nmore\n"})
    assert texts(find(f"hf:{folder}:short")) == ["short", "more"]


def test_what_datasets_saves_is_read(tmp_path, find):
    rows = [{"messages": chat("a", "b"), "tools": [{"name": "f", key: 1}]} for key in ("x", "y")]
    features = datasets.Dataset.from_list(rows).features | {"tools": datasets.List(datasets.Json())}
    for index, dataset in enumerate(
        datasets.Dataset.from_list(rows, kind) for kind in (None, datasets.Features(features))
    ):
        dataset.save_to_disk(tmp_path / f"saved-{index}")
        dataset.to_parquet(tmp_path / f"{index}.parquet")
        assert rows_in(find([str(tmp_path / f"saved-{index}"), str(tmp_path / f"{index}.parquet")])) == rows * 2


def test_remote_sources_reach_the_tokens(tmp_path, hub, s3):
    s3.put("a.txt", "from S3")
    dataset = open_rows(tmp_path, None, train_file=["hf:owner/set:short", f"{s3.address}/a.txt"])
    assert [trained for _, trained in texts_of(dataset)] == ["short</s>", "from S3</s>"]
    assert "hf:owner/set:short:train" in "\n".join(dataset.summary.notes)
    assert any((tmp_path / "cache/downloads/s3").iterdir())
