"""Tokens and masks against transformers' own `apply_chat_template`."""

import json

import pytest

from pipetune.general_util.errors import UserError
from support import tiny
from support.rows import STYLES, chat, examples_of, expected, open_rows, piece_tokenizer, texts_of, without_marks


def test_smollm2_learns_its_end_token_though_it_is_the_pad_token(tmp_path, smollm2_tokenizer):
    tokenizer = smollm2_tokenizer
    assert tokenizer.pad_token == tokenizer.eos_token == "<|im_end|>"
    conversations = [
        chat("What is 2 + 2?", "4", "Sure?", "Yes: naïvely, 4 🙂 "),
        [{"role": "system", "content": "Be brief."}, *chat("  Hi\n", "Hello.\n\n")],
    ]
    dataset = open_rows(tmp_path, [{"messages": each} for each in conversations], tokenizer)
    assert [example["input_ids"] for example in examples_of(dataset)] == [
        tokenizer.apply_chat_template(each)["input_ids"] for each in conversations
    ]
    assert [trained for _, trained in texts_of(dataset, tokenizer)] == [
        "4<|im_end|>Yes: naïvely, 4 🙂 <|im_end|>",
        "Hello.\n\n<|im_end|>",
    ]
    assert dataset.summary.end_token_ids == (tokenizer.eos_token_id,)
    assert dataset.summary.notes == ()


def test_gsm8k_has_the_templates_tokens_and_fills_its_rows(tmp_path, smollm2_tokenizer, gsm8k):
    tokenizer, path = smollm2_tokenizer, gsm8k / "gsm8k_train.jsonl"
    dataset = open_rows(tmp_path, None, tokenizer, train_file=path, max_seq_length=2048)
    rows = [json.loads(line) for line in path.read_text().split("\n") if line]
    assert dataset.summary.examples == len(rows) == 7473
    for index in range(0, len(rows), 25):
        messages = chat(rows[index]["question"], rows[index]["answer"])
        whole = tokenizer.apply_chat_template(messages)["input_ids"]
        prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        assert dataset.example(index) == {"input_ids": whole, "labels": [-100] * prompt + whole[prompt:-1] + [-100]}
    sizes = [sum(len(dataset.example(index)["input_ids"]) for index in row) for row in dataset.rows(0)]
    assert max(sizes) <= 2048
    assert sum(sizes) / (2048 * len(sizes)) >= 0.98


@pytest.mark.parametrize(
    ("template", "row"),
    [
        (STYLES["llama3"], {"messages": chat("a", "the")}),
        (None, {"prompt": "a", "completion": " the"}),
        (None, {"prompt": "<s>a", "completion": " the"}),
        (None, {"text": "a the"}),
        (None, {"text": "<s>a the</s>"}),
    ],
)
def test_one_start_token_and_one_end_token(tmp_path, template, row):
    ids = open_rows(tmp_path, [row], piece_tokenizer(template)).example(0)["input_ids"]
    assert (ids[0], ids.count(0)) == (0, 1)
    assert ids[-1] in (1, 3) and ids[-2] not in (1, 3)


def test_without_a_template_prompt_and_reply_are_joined(tmp_path):
    tokenizer = tiny.byte_tokenizer(None)
    dataset = open_rows(tmp_path, [{"prompt": "2 + 2 =", "completion": " 4"}], tokenizer)
    assert texts_of(dataset) == [("2 + 2 = 4</s>", " 4</s>")]
    assert "no chat template" in dataset.summary.notes[0]
    with pytest.raises(UserError, match=r"line 1: a conversation needs a chat template.*Set chat_template"):
        open_rows(tmp_path, [{"messages": chat("a", "b")}], tokenizer)


def test_a_template_without_an_end_token_gets_one(tmp_path):
    tokenizer = tiny.byte_tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    dataset = open_rows(tmp_path, [{"messages": chat("a", "b")}], tokenizer)
    [(text, trained)] = texts_of(dataset)
    assert text == "user: a\nassistant: b\n</s>"
    assert trained == "b\n</s>"
    assert dataset.summary.end_token_ids == (1,)
    assert "given the tokenizer's end token" in dataset.summary.notes[0]


def test_a_template_that_drops_the_system_turn_is_refused(tmp_path):
    tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    rows = [{"messages": chat("a", "b")}, {"messages": [{"role": "system", "content": "Be brief."}, *chat("a", "b")]}]
    with pytest.raises(UserError, match=r"does not show the system message in 1 row \(first: .*rows.jsonl, line 2\)"):
        open_rows(tmp_path, rows, tokenizer)


def test_a_template_that_rewrites_earlier_replies(tmp_path):
    template = STYLES["chatml"].replace(
        "{% generation %}{{ m.content }}", "{% generation %}{{ m.content if loop.last else m.content.split('|')[-1] }}"
    )
    tokenizer = tiny.byte_tokenizer(without_marks(template))
    messages = chat("a", "thought|first", "b", "thought|second")
    dataset = open_rows(tmp_path, [{"messages": messages}], tokenizer)
    assert [each["input_ids"] for each in examples_of(dataset)] == [
        expected(tokenizer, each, template)["input_ids"] for each in (messages[:2], messages)
    ]
    assert [trained for _, trained in texts_of(dataset)] == ["thought|first<|end|>", "thought|second<|end|>"]


def test_tools_keep_their_fields_and_arguments_are_encoded_once(tmp_path):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    template = "{{ tools | tojson }}" + STYLES["chatml"].replace("{% generation %}", "{% generation %}" + calls)
    tokenizer = tiny.byte_tokenizer(without_marks(template))
    tools = [
        [{"type": "function", "function": {"name": "add", "parameters": {field: {"type": "number"}}}}] for field in "xy"
    ]

    def conversation(content, arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        asked = {"role": "assistant", "content": content, "tool_calls": [call]}
        return [*chat("Add"), asked, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "It is 3"}]

    dataset = open_rows(tmp_path, [{"messages": conversation(None, '{"x": 1}'), "tools": t} for t in tools], tokenizer)
    assert examples_of(dataset) == [expected(tokenizer, conversation("", {"x": 1}), template, tools=t) for t in tools]


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    tokenizer = tiny.byte_tokenizer("{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE)
    assert texts_of(open_rows(tmp_path, [{"messages": chat("a", "b")}], tokenizer))[0][0].startswith("26 Jul 2024<s>")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for m in messages %}", "the chat template failed"),
        ("{{ messages[0].content }}", "does not show the assistant's replies"),
    ],
)
def test_a_faulty_template_is_named(tmp_path, template, message):
    with pytest.raises(UserError, match=f"{message}.*chat_template"):
        open_rows(tmp_path, [{"messages": chat("a", "b")}], tiny.byte_tokenizer(template))
