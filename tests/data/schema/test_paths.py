"""Nested fields in `columns.*`, against the flat rows that they stand for."""

import copy
import csv
import io
import json

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from pipetune.data.schema.fields import Fields
from pipetune.data.schema.reading import without
from pipetune.general_util.errors import UserError
from support import tiny
from support.rows import chat, open_rows, texts_of

NESTED = {"a": {"b": [{"c": "Why?"}, {"c": "So."}]}}
COLUMNS = dict(prompt="a.b.0.c", completion="a.b.1.c")


def assert_reads_as(dataset, messages):
    assert texts_of(dataset)[0][0] == tiny.byte_tokenizer().apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        (NESTED, "a.b.0.c", "a.b.1.c"),
        (NESTED, "A.B.-2.C", "a.b.-1.c"),
        ({"a.b": "Why?", "a": {"b": "no", "c": "So."}}, "a.b", "a.c"),
        ({"a.b": ["Why?"], "x": {"y.z": "So.", "y": {"z": "no"}}}, "a.b.0", "x.y.z"),
        ({"a": {"0": "Why?"}, "answer": "So."}, "a.0", None),
        ({"question": "Why?", "answers": {"text": ["So.", "no"]}}, None, "answers.text.0"),
        ({"history": [["no", "no"], ["Why?", "So."]]}, "history.-1.0", "history.-1.1"),
        ({"messages": chat("Why?", "So.", "no", "no")}, "messages.0.content", "messages.1.content"),
        ({"in": {"messages": chat("Why?")}, "out": [{"message": chat("", "So.")[1]}]}, "in.messages", "out.0.message"),
    ],
)
def test_a_path_reads_as_the_flat_row(row, prompt, completion, tmp_path):
    assert_reads_as(open_rows(tmp_path, [row], columns=dict(prompt=prompt, completion=completion)), chat("Why?", "So."))


@pytest.mark.parametrize("kind", ["json cell", "python cell", "parquet"])
def test_a_path_leads_into_a_tables_cell(kind, tmp_path):
    if kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist([NESTED]), path := tmp_path / "rows.parquet")
    else:
        text, spell = io.StringIO(), json.dumps if kind == "json cell" else repr
        csv.writer(text).writerows([["id", "a"], [1, spell(NESTED["a"])]])
        (path := tmp_path / "rows.csv").write_text(text.getvalue())
    assert_reads_as(open_rows(tmp_path, None, train_file=path, columns=COLUMNS), chat("Why?", "So."))


def test_a_pairs_prompt_may_be_nested(tmp_path):
    sides = dict(chosen="So.", rejected="No.")
    nested = open_rows(tmp_path, [NESTED | sides], objective="dpo", columns=dict(prompt="a.b.0.c"))
    assert texts_of(nested) == texts_of(open_rows(tmp_path, [dict(prompt="Why?", **sides)], objective="dpo"))


def test_paths_are_ignored_at_their_places_in_the_given_row(tmp_path):
    row = {"messages": [{"role": "system", "content": "no"}, *chat("no", "no", "Why?", "So.")]}
    row["messages"][4]["weight"] = 0
    ignore = ["messages.0", "messages.1", "messages.2", "messages.-1.weight", "messages.9", "absent.x"]
    assert_reads_as(open_rows(tmp_path, [row], columns=dict(ignore=ignore)), chat("Why?", "So."))
    assert without({"a.b": 1, "a": {"b": 2}}, ["a.b"]) == {"a": {"b": 2}}


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("x.y", "the row's fields are 'a'"),
        ("a.x", "the fields of a are 'b'"),
        ("a.b.2.c", "a.b is a list of 2 items, counted from 0"),
        ("a.b.0.c.d", r"a.b.0.c is 'Why\?', which is no object or list, nor one in valid JSON"),
    ],
)
def test_a_path_that_the_row_lacks_is_explained(path, words, tmp_path):
    with pytest.raises(UserError, match=f"line 1: columns.prompt is '{path}', and {words}"):
        open_rows(tmp_path, [NESTED], columns=COLUMNS | dict(prompt=path))


NAMES = st.sampled_from(["a", "b", "0"])
TREES = st.recursive(
    st.integers(), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner), max_leaves=8
)


def places_in(value):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for step, child in children:
        yield (step,)
        yield from ((step, *rest) for rest in places_in(child))


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(NAMES, TREES, min_size=1))
def test_a_path_takes_and_ignores_what_indexing_does(row):
    original = copy.deepcopy(row)
    for steps in places_in(row):
        path, expected = ".".join(map(str, steps)), copy.deepcopy(row)
        parent = expected
        for step in steps[:-1]:
            parent = parent[step]
        assert Fields(row).take(path) == parent.pop(steps[-1])
        assert without(row, [path]) == expected and row == original
