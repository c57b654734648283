"""A field that changes what a row means is honoured, or stops the run."""

import pytest

from pipetune.general_util.errors import UserError
from support import tiny
from support.rows import chat, examples_of, open_rows, texts_of

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT, IDS = {"messages": chat("a", "b")}, {"input_ids": [5, 6, 7]}
SHAREGPT_PAIR = {
    "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}, {"from": "human", "value": "c"}],
    "chosen": {"from": "gpt", "value": "d"},
    "rejected": {"from": "gpt", "value": "e"},
}
WHOLE_PAIR = {"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "e")}


def with_first_reply(**fields):
    messages = chat("a", "b", "c", "d")
    return {"messages": [messages[0], messages[1] | fields, *messages[2:]]}


def rendered(messages):
    return tiny.byte_tokenizer().apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"context": "c", "question": "q", "answer": "b"}, chat("c\n\nq", "b")),
        ({"contexts": ["c", "d"], "prompt": "q", "response": "b"}, chat("c\n\nd\n\nq", "b")),
        ({"context": "c", "instruction": "q", "input": "i", "output": "b"}, chat("q\n\ni\n\nc", "b")),
        ({"instruction": "i", "question": "q", "answer": "b"}, chat("i\n\nq", "b")),
        ({"context": "c  d", "prompt": "Read c d.", "completion": "b", "choices": ["c"]}, chat("Read c d.", "b")),
        (CHAT | {"context": "c"}, chat("c\n\na", "b")),
        (CHAT | {"System_Prompt": "Be brief."}, [SYSTEM, *chat("a", "b")]),
        ({"system_message": "Be brief.", "instruction": "a", "output": "b"}, [SYSTEM, *chat("a", "b")]),
        ({"question": "a", "reasoning": "why", "answer": "b"}, chat("a", "<think>\nwhy\n</think>\n\nb")),
        (
            {
                "messages": chat(
                    [{"type": "text", "value": "a"}],
                    [{"type": "reasoning", "value": "why"}, {"type": "text", "value": "b"}],
                )
            },
            chat("a", "<think>\nwhy\n</think>\n\nb"),
        ),
        (CHAT | {"images": [], "audio": None, "label": True, "weight": 1, "context": ""}, chat("a", "b")),
        ({"question": "a", "answer": "False", "label": False}, chat("a", "False")),
        (CHAT | {"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, chat("a", "b")),
    ],
)
def test_a_row_is_the_conversation_that_all_its_fields_stand_for(tmp_path, row, messages):
    assert texts_of(open_rows(tmp_path, [row])) == [(rendered(messages), messages[-1]["content"] + "<|end|>")]


@pytest.mark.parametrize(
    "switch",
    [
        {"train": False},
        {"training": "False"},
        {"loss": False},
        {"loss_weight": 0.0},
        {"masked": True},
        {"label": False},
    ],
)
def test_a_switch_takes_a_reply_out_of_the_loss(tmp_path, switch):
    dataset = open_rows(tmp_path, [with_first_reply(**switch)])
    assert (texts_of(dataset), dataset.summary.notes) == ([(rendered(chat("a", "b", "c", "d")), "d<|end|>")], ())


@pytest.mark.parametrize(
    "fields",
    [
        {"completion_mask": [0, 0, 1]},
        {"assistant_masks": [False, True, True], "labels": [5, -100, 7], "attention_mask": [True] * 3},
        {"loss_mask": [0.0, 0.0, 1.0], "position_ids": [0, 1, 2]},
        {"prompt_length": 2},
    ],
)
def test_a_mask_decides_which_token_ids_are_trained(tmp_path, fields):
    assert examples_of(open_rows(tmp_path, [IDS | fields])) == [IDS | {"labels": [-100, -100, 7]}]


@pytest.mark.parametrize("verdict", [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}, {"weight": 0}])
def test_a_row_that_is_marked_bad_is_left_out_and_counted(tmp_path, verdict):
    dataset = open_rows(tmp_path, [CHAT, {"prompt": "a", "completion": "wrong"} | verdict])
    assert [trained for _, trained in texts_of(dataset)] == ["b<|end|>"]
    assert "1 example left out, because a label" in dataset.summary.notes[0]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (CHAT | {"images": ["boat.jpg"]}, "images"),
        ({"text": "<image>A boat", "image": "boat.jpg"}, "image"),
        (with_first_reply(audio={"id": "1"}), "messages.audio"),
        (with_first_reply(train_detail=[{"begin_offset": 0, "train": False}]), "messages.train_detail"),
        (with_first_reply(loss_weight=0.5), "messages.loss_weight"),
        ({"messages": [message | {"train": True} for message in chat("a", "b")]}, "messages.train"),
        (CHAT | {"label": 0}, "label"),
        (CHAT | {"sample_weight": 2}, "sample_weight"),
        (CHAT | {"loss_mask": [0, 1]}, "loss_mask"),
        (CHAT | {"history": [["x", "y"]]}, "history"),
        (CHAT | {"chat_template_kwargs": {"custom_instructions": "Rhyme."}}, "chat_template_kwargs"),
        (with_first_reply() | {"context": "facts"}, "context"),
        ({"messages": [SYSTEM, *chat("a", "b")], "system_prompt": "Ramble."}, "system_prompt"),
        ({"question": "Which?", "choices": ["red", "blue"], "answer": "B"}, "choices"),
        (IDS | {"mask": [1, 0, 0]}, "mask"),
        (IDS | {"position_ids": [0, 1, 0]}, "position_ids"),
        (IDS | {"attention_mask": [1, 1, 2]}, "attention_mask"),
    ],
)
def test_a_field_that_cannot_be_honoured_stops_the_run_and_the_remedy_works(tmp_path, row, name):
    with pytest.raises(UserError, match=rf"rows.jsonl, line 1: .*columns.ignore=\[{name}\]"):
        open_rows(tmp_path, [row])
    summary = open_rows(tmp_path, [row], columns={"ignore": [name]}).summary
    assert (summary.examples, summary.notes) == (1, ())


@pytest.mark.parametrize(
    ("row", "chosen"),
    [
        (SHAREGPT_PAIR, "chosen"),
        (WHOLE_PAIR, "chosen"),
        (WHOLE_PAIR | {"prompt": "a"}, "chosen"),
        (
            {
                "input": {"messages": chat("a", "b", "c")},
                "preferred_output": chat("", "d")[1:],
                "non_preferred_output": chat("", "e")[1:],
            },
            "preferred_output",
        ),
    ],
)
def test_a_pair_stops_fine_tuning_and_both_remedies_work(tmp_path, row, chosen):
    with pytest.raises(UserError, match=f"Set objective=dpo, or columns.completion={chosen}"):
        open_rows(tmp_path, [row])
    dataset = open_rows(tmp_path, [row], columns={"completion": chosen})
    assert texts_of(dataset) == [(rendered(chat("a", "b", "c", "d")), "d<|end|>")]
    assert open_rows(tmp_path, [row], objective="dpo").sequences(0)[0] == dataset.example(0)


def test_both_sides_of_a_pair_get_the_context_and_the_system_prompt(tmp_path):
    row = {"question": "q", "context": "c", "system_prompt": "Be brief.", "chosen": "d", "rejected": "e"}
    sides = open_rows(tmp_path, [row], objective="dpo").sequences(0)
    wanted = [rendered([SYSTEM, *chat("c\n\nq", text)]) for text in "de"]
    assert [tiny.byte_tokenizer().decode(side["input_ids"]) for side in sides] == wanted
