"""Replies in several messages, and messages that a cell holds as text, against the plain way to write them."""

import json

import pytest

from pipetune.general_util.errors import UserError
from support import tiny
from support.rows import STYLES, chat, examples_of, expected, open_rows, without_marks

TOKENIZER = tiny.byte_tokenizer(without_marks(STYLES["qwen"]))
NAIL, BOLT = ({"name": "stock", "arguments": {"item": item}} for item in ("nail", "bolt"))
CALLS = [{"type": "function", "function": each} for each in (NAIL, BOLT)]
RESULTS = [{"role": "tool", "content": "12"}, {"role": "tool", "content": "30"}]


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call_turn(call, role="tool_call"):
    return {"role": role, "content": json.dumps(call)}


def harmony_call(call):
    return reply(json.dumps(call["arguments"]), channel="commentary", recipient="functions.stock")


LOOKING, THINKING = reply("Let me look.", tool_calls=CALLS), reply("7", reasoning_content="Add.")
PARTS = {
    "ms-swift": ([reply("Let me look."), call_turn(NAIL), call_turn(BOLT)], LOOKING),
    "ShareGPT": ([call_turn(each, "function_call") for each in (NAIL, BOLT)], reply("", tool_calls=CALLS)),
    "OpenAI": ([reply("Let me look."), *(reply(None, tool_calls=[each]) for each in CALLS)], LOOKING),
    "analysis": ([reply("Add.", channel="analysis"), reply("7", channel="final")], THINKING),
    "Muse": ([reply("Add.", recipient="self"), reply("7")], THINKING),
    "reasoning alone": ([reply(None, reasoning_content="Add."), reply("7")], THINKING),
    "Harmony": (
        [
            *(reply(text, channel="analysis") for text in ("So.", "Ask.")),
            reply("Let me look.", channel="commentary"),
            *map(harmony_call, (NAIL, BOLT)),
        ],
        LOOKING | {"reasoning_content": "So.\n\nAsk."},
    ),
}


@pytest.mark.parametrize("case", PARTS)
def test_the_parts_of_a_reply_are_one_reply(tmp_path, case):
    parts, whole = PARTS[case]
    rest = [*RESULTS, reply("12 and 30.")] if "tool_calls" in whole else []
    dataset = open_rows(tmp_path, [{"messages": [*chat("a"), *parts, *rest]}], TOKENIZER)
    assert examples_of(dataset) == [expected(TOKENIZER, [*chat("a"), whole, *rest], STYLES["qwen"])]
    assert dataset.summary.notes == ()


def test_two_plain_replies_stay_two_and_another_channel_is_an_unused_field(tmp_path):
    dataset = open_rows(tmp_path, [{"messages": [*chat("a", "b"), reply("c", channel="email")]}], TOKENIZER)
    assert examples_of(dataset) == [expected(TOKENIZER, [*chat("a", "b"), reply("c")], STYLES["qwen"])]
    assert "not used: 'messages.channel'" in dataset.summary.notes[0]


def test_a_pair_parts_at_a_whole_reply(tmp_path):
    def pair(calling, thinking):
        start = [*chat("a"), *calling, *RESULTS]
        rows = [{"chosen": [*start, *thinking], "rejected": [*start, reply("8")]}]
        rows.append({"prompt": "a", "history": [["b", "c"]], "chosen": thinking, "rejected": "8"})
        return examples_of(open_rows(tmp_path, rows, TOKENIZER, objective="dpo"))

    assert pair(PARTS["ms-swift"][0], PARTS["analysis"][0]) == pair([LOOKING], [THINKING])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([reply("So.", weight=0), call_turn(NAIL)], r"messages\[2\] and the message before it are one reply"),
        ([reply("Add.", channel="analysis")], "an analysis that no answer or tool call follows"),
        ([reply("1 + 1", channel="analysis", recipient="python")], "is sent to 'python', which is no function"),
    ],
)
def test_parts_that_make_no_reply_are_refused(tmp_path, parts, message):
    with pytest.raises(UserError, match=message):
        open_rows(tmp_path, [{"messages": [*chat("a"), *parts]}], TOKENIZER)


@pytest.mark.parametrize("as_text", [json.dumps, repr])
@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": chat("a", "b", "c"), "completion": [reply("d")]}, {}),
        ({"prompt": chat("a"), "chosen": [reply("b")], "rejected": [reply("c")]}, {"objective": "dpo"}),
        ({"chosen": chat("a", "b"), "rejected": chat("a", "c")}, {"objective": "dpo"}),
        ({"chosen": chat("a", "b"), "rejected": chat("a", "c")}, {"columns": {"completion": "chosen"}}),
    ],
)
def test_messages_in_a_cell_are_messages(tmp_path, as_text, row, settings):
    cells = {name: as_text(value) for name, value in row.items()}
    dataset = open_rows(tmp_path, [cells, row], **settings)
    assert dataset.example(0) == dataset.example(1)


def test_a_transcript_to_judge_or_to_write_stays_text(tmp_path):
    transcript = json.dumps(chat("a", "b"))
    dataset = open_rows(tmp_path, [{"prompt": transcript, "completion": transcript}], TOKENIZER)
    assert examples_of(dataset) == [expected(TOKENIZER, chat(transcript, transcript), STYLES["qwen"])]
    assert "messages written as text" in dataset.summary.notes[0]
