"""Each format against a writer that is not ours, and files as people save and damage them."""

import bz2
import codecs
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import pandas
import pyarrow as pa
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from pipetune.data.formats import arrow as formats_arrow
from pipetune.data.formats import delimited as formats_csv
from pipetune.data.formats import json_stream as formats_json
from pipetune.data.formats import text as formats_text
from pipetune.data.formats import torch_file as formats_torch
from pipetune.data.formats.rows import MAX_ROW_CHARACTERS
from pipetune.data.sources.resolve import read_rows
from pipetune.general_util.errors import UserError
from support.files import jsonl, notes_of, rows_in, saved
from support.rows import chat, examples_of, open_rows

ROWS = [
    {"question": "2, plus; 2?", "answer": "NA"},
    {"question": 'Say "é 🙂"\n\ntwice\u2028', "answer": "1.50"},
    {"question": " padded\t", "answer": "007"},
    {"question": "null", "answer": ""},
]
GOOD = b'{"prompt": "a", "completion": "b"}\n'
PROPERTY = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def table(rows=ROWS, delimiter=",", **options):
    return pandas.DataFrame(rows).to_csv(sep=delimiter, **{"index": False} | options)


def written(write, *arguments, **options):
    """The bytes that a library writes to the file that is its last argument."""
    write(*arguments, file := io.BytesIO(), **options)
    return file.getvalue()


def arrow_stream(rows, file):
    with pa.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows)


TEXT_FILES = {
    "lines.jsonl": jsonl(ROWS),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "row-a-line.json": "[\n" + ",\n".join(map(json.dumps, ROWS)) + ",\n]",
    "wrapped.json": json.dumps({"tags": ["a"], "authors": [{"name": "b"}], "data": ROWS, "version": 1}),
    "wrapped-indented.json": json.dumps({"meta": {"size": 4}, "qa": ROWS}, indent=1),
    "one-after-another.json": "\n".join(json.dumps(row, indent=4) for row in ROWS),
    "joined.json": json.dumps(ROWS[:2]) + "\n" + json.dumps(ROWS[2:]),
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
}
FILES = {name: text.encode() for name, text in TEXT_FILES.items()} | {
    "rows.parquet": written(parquet.write_table, pa.Table.from_pylist(ROWS), row_group_size=3),
    "rows.feather": written(feather.write_feather, pa.Table.from_pylist(ROWS)),
    "rows.arrow": written(arrow_stream, pa.Table.from_pylist(ROWS)),
    "rows.pt": written(torch.save, ROWS),
    "old.pt": written(torch.save, ROWS, _use_new_zipfile_serialization=False),
}
COMPRESSORS = {".gz": gzip.compress, ".zst": zstandard.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_rows_whatever_its_name_and_compression(tmp_path, name):
    for other in (name, name.upper(), "plain", "a.json", "a.jsonl", "a.csv", "a.txt", "a.parquet", "a.jsonl.gz"):
        assert rows_in(saved(tmp_path / other, FILES[name])) == ROWS, other
    for suffix, compress in COMPRESSORS.items():
        in_two_parts = compress(FILES[name][:20]) + compress(FILES[name][20:])
        assert rows_in(saved(tmp_path / (name + suffix), in_two_parts)) == ROWS, suffix


@pytest.mark.parametrize("name", ["indented.json", "semicolons.csv", "rows.parquet", "rows.pt"])
def test_each_format_gives_the_tokens_of_json_lines(tmp_path, name):
    assert examples_of(open_rows(tmp_path, FILES[name])) == examples_of(open_rows(tmp_path, ROWS))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("utf-32-le"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n \n" + text + "\n\n \n",
        lambda text: text.rstrip("\n"),
    ],
)
def test_other_ways_to_save_a_file_give_the_same_rows(tmp_path, save):
    for name, text in TEXT_FILES.items():
        assert rows_in(saved(tmp_path / name, save(text))) == ROWS, name


def test_joined_files_may_keep_a_mark_each(tmp_path):
    assert rows_in(saved(tmp_path / "a.jsonl", (codecs.BOM_UTF8 + GOOD) * 2)) == [json.loads(GOOD)] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "completion": "b"', "not valid JSON"),
        (b"a,b", "must be JSON Lines"),
        (b'[{"text": "a"}]', "a JSON array"),
        (b'"text"', "not an object"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "stands alone"),
        (b'{"text": "a", "text": "b"}', "'text' appears twice"),
        pytest.param(b'{"text": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}", "nested more than", id="deep"),
        pytest.param(b'{"x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested more than", id="very deep"),
    ],
)
@pytest.mark.parametrize("before", [0, 2])
def test_a_bad_line_is_named_and_the_others_are_read(tmp_path, line, message, before):
    rows = rows_in(saved(tmp_path / "a.jsonl", GOOD * before + b"\n" + line + b"\n" + GOOD * 2))
    problem = rows.pop(before)
    assert f"a.jsonl, line {before + 2}: " in problem and message in problem
    assert rows == [json.loads(GOOD)] * (before + 2)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\\n]},é🙂', max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
    max_leaves=6,
)


@PROPERTY
@given(st.lists(JSON_VALUES.map(lambda value: {"x": value})), st.sampled_from([None, 1]), st.integers(1, 40))
def test_an_array_gives_its_rows_wherever_the_window_ends(rows, indent, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats_json, "WINDOW_CHARACTERS", window)
        text = json.dumps(rows, indent=indent)
        found = list(formats_json.read_json(io.StringIO(text), "a", None, by_line=True))
    assert [json.loads(row) for _, row in found] == rows
    if indent:
        assert [number for number, _ in found] == [n for n, line in enumerate(text.split("\n"), 1) if line == " {"]


def test_an_array_names_bad_rows_and_keeps_the_spelling_of_numbers(tmp_path):
    first, second = rows_in(saved(tmp_path / "a.json", '[{"answer": 1.50e3}, 7]'))
    assert first["answer"].spelling == "1.50e3" and "a.json, row 2: '7' is not an object" in second
    assert rows_in(saved(tmp_path / "a.json", '["a", "b"]')) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("row", [{"data": [{"a": 1}], "text": "b"}, {"instruction": "a", "instances": ROWS}])
def test_a_lone_row_with_a_list_is_no_wrapper(tmp_path, row):
    for indent in (None, 2):
        assert rows_in(saved(tmp_path / "a.json", json.dumps(row, indent=indent))) == [row]


@pytest.mark.parametrize("name", ["a.json", "wrapped.json", "a.csv", "a.txt"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    rows = [{"question": "word " * 1000, "answer": "b"}] * 4000
    text = {"a.json": json.dumps(rows), "wrapped.json": json.dumps({"data": rows})}.get(name)
    text = text or "question,answer\n" * (name == "a.csv") + f"{rows[0]['question']},b\n" * len(rows)
    [source] = saved(tmp_path / name, text)
    tracemalloc.start()
    try:
        size = sum(len(row) for _, row in read_rows(source))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 20_000_000 and peak < 4_000_000


@PROPERTY
@given(
    st.lists(st.fixed_dictionaries(dict.fromkeys(["prompt", "answer"], st.text('a1 ,;\t|"\n\\é', max_size=8)))),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter, quoting, end):
    writer = csv.DictWriter(
        file := io.StringIO(), ["prompt", "answer"], delimiter=delimiter, quoting=quoting, lineterminator=end
    )
    writer.writeheader()
    writer.writerows(rows)
    found = rows_in(saved(tmp_path_factory.getbasetemp() / "property.csv", file.getvalue()))
    assert found == [row for row in rows if "".join(row.values()).strip()]


@pytest.mark.parametrize("names", [("question", "answer"), ("de", "en")])
@pytest.mark.parametrize("title", ["Our data\n", "Our data;\n;\n", "# made on Monday, 3 May\n# by us\n\n"])
def test_a_title_above_the_header_is_passed_over_and_shown(tmp_path, names, title):
    rows = [dict(zip(names, row.values(), strict=True)) for row in ROWS]
    sources = saved(tmp_path / "a.csv", title + table(rows, ";"))
    assert rows_in(sources) == rows
    assert f"header on line {title.count(chr(10)) + 1}; passed over: '{title[:8]}" in notes_of(sources)


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.csv", "sep=:\nde:en\na,b:c\n", [{"de": "a,b", "en": "c"}]),
        ("a.csv", 'de, en\na, "b, c"\n', [{"de": "a", "en": "b, c"}]),
        ("a.csv", "de,en,\n,,\na,b,\n", [{"de": "a", "en": "b"}]),
        ("a.csv", 'de,en\na,"b\r\nc"\n', [{"de": "a", "en": "b\r\nc"}]),
        ("a.csv", ",text\n0,a\n", [{"column 1": "0", "text": "a"}]),
        ("a.csv", "text\nOne, two\nThree\n", [{"text": "One, two"}, {"text": "Three"}]),
        ("a.tsv", 'de\ten\n"Ja", sagte er\t"Yes"\n', [{"de": '"Ja", sagte er', "en": '"Yes"'}]),
        ("a.csv", 'prompt,completion\n"[1, 2]","{""a"": 1}"\n', [{"prompt": "[1, 2]", "completion": '{"a": 1}'}]),
    ],
)
def test_tables_as_people_write_them(tmp_path, name, text, rows):
    assert rows_in(saved(tmp_path / name, text)) == rows


def test_quotes_that_may_be_text_are_shown(tmp_path):
    assert """removed, as in CSV: '"Yes"'""" in notes_of(saved(tmp_path / "a.tsv", 'de\ten\nJa\t"Yes"\n'))
    assert not notes_of(saved(tmp_path / "a.tsv", table(delimiter="\t", quoting=csv.QUOTE_ALL)))


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_lists_in_cells_are_decoded(tmp_path, write):
    rows = [{"messages": chat("it's", 'a "b"\n')}, {"input_ids": [1, 2]}, {"completion": chat("a")}]
    found = rows_in(saved(tmp_path / "a.csv", table([{key: write(row[key]) for key in row} for row in rows])))
    assert found == [{"completion": ""} | row for row in rows]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"a,b,c", "3 cells, but the header has 2"),
        (b"Total: 2", "1 cell, but the header has 2"),
        (b"prompt,completion", "the header again"),
        (b'"a" b,c', "text follows a cell's closing quote"),
        (b"caf\xe9,b", "not valid UTF-8"),
    ],
)
def test_a_bad_row_of_a_table_is_named_by_its_line(tmp_path, line, message):
    first, problem, last = rows_in(saved(tmp_path / "a.csv", b'prompt,completion\n"a\n",b\n\n' + line + b"\nc,d\n"))
    assert f"a.csv, line 5: {message}" in problem
    assert (first["completion"], last["completion"]) == ("b", "d")


def test_plain_text_is_one_document_and_a_long_one_loses_nothing(tmp_path):
    text = "[1] A question, an answer.\n  Indented, too.\n\n{Braces}, é\n"
    assert rows_in(saved(tmp_path / "a.txt", text.replace("\n", "\r\n").encode("utf-16"))) == [{"text": text}]
    sources = saved(tmp_path / "a.txt.gz", gzip.compress(text.encode() * 12_000))
    documents = [row["text"] for row in rows_in(sources)]
    assert "".join(documents) == text * 12_000 and "read as documents" in notes_of(sources)
    assert len(documents) == 3 and all(document.endswith("\n\n") for document in documents[:-1])


def test_a_document_that_starts_with_a_table_is_text(tmp_path):
    text = "# Ports\n\n| Input | Output |\n|---|---|\n| a | b |\n"
    assert rows_in(saved(tmp_path / "a.md", text)) == [{"text": text}]


def test_a_corpus_on_one_line_is_cut_between_words(tmp_path, monkeypatch):
    monkeypatch.setattr(formats_text, "DOCUMENT_CHARACTERS", 20)
    monkeypatch.setattr(formats_text, "MAX_ROW_CHARACTERS", 100)
    text = "title\n" + "some words, " * 50 + "x" * 70 + " end"
    documents = list(read_rows(*saved(tmp_path / "a.txt", text)))
    texts = [json.loads(row)["text"] for _, row in documents]
    assert "".join(texts) == text and max(map(len, texts)) < 150
    assert all(text.startswith(" ") for text in texts[1:])
    assert [number for number, _ in documents] == [1] + [2] * (len(texts) - 1)


def test_parquet_adds_no_null_fields_to_tools(tmp_path):
    def call(name, **arguments):
        parameters = {"properties": {key: {"type": "string"} for key in arguments}}
        reply = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
        return {"messages": [*chat("a"), reply], "tools": [{"name": name, "parameters": parameters}]}

    rows = [call("weather", city="Oslo"), call("add", a=1, b=[2, None]), call("now")]
    inferred = pa.Table.from_pylist(rows)
    assert inferred.to_pylist() != rows
    assert rows_in(saved(tmp_path / "a.parquet", written(parquet.write_table, inferred))) == rows


def test_parquet_values_come_as_they_were_written(tmp_path):
    columns = {
        "float32": (pa.array([0.1], pa.float32()), 0.1),
        "missing": (pa.array([float("nan")]), None),
        "decimal": (pa.array([decimal.Decimal("1.50")]), "1.50"),
        "date": (pa.array([datetime.date(2024, 1, 2)]), "2024-01-02"),
        "bytes": (pa.array(["é".encode()]), "é"),
        "image": (pa.array([b"\x89PNG"]), {"binary bytes": 4}),
        "category": (pa.array(["a"]).dictionary_encode(), "a"),
        "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), {"a": 1}),
        "json": (pa.array(['{"a": null}'], pa.json_()), {"a": None}),
    }
    content = written(parquet.write_table, pa.table({name: column for name, (column, _) in columns.items()}))
    assert rows_in(saved(tmp_path / "a.parquet", content)) == [{name: value for name, (_, value) in columns.items()}]


IDS = [{"input_ids": [1, 2]}, {"input_ids": [3, 4]}]


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        ([{"input_ids": torch.tensor(row["input_ids"])} for row in IDS], IDS),
        ({"input_ids": torch.tensor([[1, 2], [3, 4]])}, IDS),
        (torch.tensor([[1, 2], [3, 4]]), IDS),
        ({"data": IDS}, IDS),
        (["a"], [{"text": "a"}]),
    ],
)
def test_what_people_save_with_torch(tmp_path, value, rows):
    assert rows_in(saved(tmp_path / "a.pt", written(torch.save, value))) == rows


def test_a_torch_file_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match=r"a\.pt holds a posix\.mkdir, and loading that could run code"):
        rows_in(saved(tmp_path / "a.pt", written(torch.save, [MakesFolder()])))
    assert not (tmp_path / "made").exists()


def zipped(name, file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, GOOD)


def tarred(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.jsonl"))


DAMAGED = [
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer.*git lfs pull"),
    ("a.jsonl", "<!DOCTYPE html>\n<html>", "a web page"),
    ("a.zip", written(zipped, "a.jsonl"), "a zip archive"),
    ("a.csv", written(zipped, "xl/workbook.xml"), "a spreadsheet"),
    ("a.tar.gz", written(tarred), "a tar archive"),
    ("a.pt", pickle.dumps(ROWS), "a pickle"),
    ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", "is binary"),
    ("a", "Once upon a time\n", r"name it \.txt"),
    ("a.txt", b"one\ncaf\xe9\n", "line 2: not valid UTF-8"),
    ("a.json", '[\n{"a": 1},\n{"a": "b', "line 3: the JSON ends too early"),
    ("a.json", '[\n{"a": 1},\n', "line 3: the JSON ends too early"),
    ("a.json", '[\n{"a": 1}\n{"a": 2}\n]', "line 3: not valid JSON .Expecting ','"),
    ("a.json", '[\n{"a": 1},\n{"a":\n None}\n]', "line 4: not valid JSON .Expecting value at 'None"),
    ("a.json", "[\n" + "[" * 100_000, "line 2: nested more than 64"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "both 'train' and 'test' seem to hold data"),
    ("a.csv", 'de,en\na,b\n"c,d\ne,f\n', "line 3: a quote that opens in this row is not closed"),
    ("a.csv", 'text\n"' + "\n" * (1 << 20) + 'a"', "line 2: a quote stays open for 1,048,576 lines"),
    ("a.csv", "| prompt | answer |\n|---|:-:|\n| a | b |\n", "a Markdown table"),
    *(("a.json", pandas.DataFrame(ROWS).to_json(orient=way), "DataFrame") for way in ("columns", "index", "split")),
    ("a.csv", "text,text\na,b\n", "line 1: the header has two columns named 'text'"),
    ("a.pt", written(torch.save, {"weight": torch.ones(2), "bias": torch.ones(3)}), "neither rows nor"),
    *((name, FILES[name][:-30], "truncated") for name in ("rows.parquet", "rows.arrow", "rows.feather", "rows.pt")),
    *((f"a.jsonl{suffix}", pack(GOOD * 50_000)[:-5], "truncated") for suffix, pack in COMPRESSORS.items()),
]


@pytest.mark.parametrize(("name", "content", "message"), DAMAGED, ids=[case[2] for case in DAMAGED])
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as caught:
        rows_in(saved(tmp_path / name, content))
    assert str(caught.value).startswith(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.json", '[\n{"text": "'), ("a.csv", "text\n"), ("a.txt", "a\n")],
)
def test_an_endless_row_is_refused_without_being_unpacked(tmp_path, name, start):
    bomb = zstandard.compress(start.encode()) + zstandard.compress(b"a" * (1 << 24)) * (1 << 13)
    with pytest.raises(UserError, match=f"line 2: over {MAX_ROW_CHARACTERS:,} characters"):
        rows_in(saved(tmp_path / f"{name}.zst", bomb))


@pytest.mark.parametrize(
    ("name", "write", "place"),
    [
        ("a.csv", table, "line 3"),
        ("a.json", json.dumps, "line 1"),
        ("a.parquet", lambda rows: written(parquet.write_table, pa.Table.from_pylist(rows)), "row 2"),
        ("a.pt", lambda rows: written(torch.save, rows), "row 2"),
    ],
)
def test_a_row_of_many_lines_is_held_to_the_limit(tmp_path, monkeypatch, name, write, place):
    for module in (formats_arrow, formats_csv, formats_json, formats_text, formats_torch):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    assert len(rows_in(saved(tmp_path / name, write([{"text": "a"}, {"text": "a\n" * 300}])))) == 2
    with pytest.raises(UserError, match=f"{place}: over .* characters"):
        rows_in(saved(tmp_path / name, write([{"text": "a"}, {"text": "a\n" * 600}])))


def test_a_small_torch_file_cannot_stand_for_an_endless_row(tmp_path):
    doubled, circle = ["a"], []
    circle.append(circle)
    for _ in range(50):
        doubled = [doubled, doubled]
    for value in (doubled, torch.zeros(1).expand(1 << 40)):
        with pytest.raises(UserError, match="row 1: over"):
            rows_in(saved(tmp_path / "a.pt", written(torch.save, [{"text": value}])))
    assert "row 1: nested more than" in rows_in(saved(tmp_path / "a.pt", written(torch.save, [{"text": circle}])))[0]
