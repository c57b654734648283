"""`eos_token`, and the trained end token in what a run saves."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from pipetune.checkpoint.conversion import convert, export
from pipetune.checkpoint.open_model import open_model, open_reference_model
from pipetune.commands import main as cli
from pipetune.data.dataset import open_dataset
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.arch.param_names import EMBEDDING, HEAD
from support import stored, tiny
from support.adapters import save_adapter
from support.commands import REPOSITORY
from support.planning import plan
from support.plugins import hook
from support.ranks import run, train
from support.vocabularies import END, TEMPLATE, with_qwens_files, with_sentencepiece

SIZE = tiny.VOCAB_SIZE
OLD_END, TURN_END = (tiny.SPECIAL_TOKENS.index(token) for token in ("</s>", "<|end|>"))
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TABLES = ["embed_tokens", "lm_head"]


def opened(folder, **settings):
    return open_model(config_from(model_name_or_path=folder, **settings))


def saved(source, folder):
    folder.mkdir()
    for name, content in source.side_files(source.dtype).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def stated(folder, file):
    return json.loads((folder / file).read_text())["eos_token_id"]


def assert_ends_with(folder, token, index, old=OLD_END):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == (token, index)
    assert tokenizer.decode(tokenizer.encode(f"a{token}</s>"), skip_special_tokens=True) == "a"
    listed = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    assert {"id": index, "content": token, "special": True}.items() <= listed[
        [e["id"] for e in listed].index(index)
    ].items()
    assert stated(folder, "generation_config.json") == [old, index]
    assert stated(folder, "config.json") == index


@pytest.mark.parametrize("tokens", [["<a>"], ["<a>", END, "<b>"]])
def test_a_new_end_token_is_special_and_starts_as_the_old_one(tokens, untied, tmp_path):
    arguments = ["--eos-token", END, "--extended-vocab", json.dumps(tokens)]
    assert cli._parser().parse_settings(["convert", "a", "b", *arguments]).eos_token == END
    convert(untied, tmp_path / "grown", extended_vocab=tokens, eos_token=END)
    assert_ends_with(tmp_path / "grown", END, SIZE + 1)
    for name in (EMBEDDING, HEAD):
        old, new = stored.stored(untied)[name], stored.stored(tmp_path / "grown")[name]
        assert torch.equal(new[:SIZE], old) and torch.equal(new[SIZE + 1], old[OLD_END])
        torch.testing.assert_close(new[SIZE], old.mean(0))


def test_a_known_end_token_keeps_its_rows(untied, tmp_path):
    source = opened(untied, eos_token="<|end|>", lora=dict(rank=2))
    assert torch.equal(source.read(HEAD), stored.stored(untied)[HEAD])
    assert source.stop_tokens() == [OLD_END, TURN_END]
    assert_ends_with(saved(source, tmp_path / "saved"), "<|end|>", TURN_END)


def test_an_ordinary_added_token_becomes_special_as_the_end_token(untied, tmp_path):
    convert(untied, tmp_path / "grown", extended_vocab=[END])
    convert(tmp_path / "grown", tmp_path / "ended", eos_token=END)
    assert_ends_with(tmp_path / "ended", END, SIZE)
    stored.assert_same_bits(stored.stored(tmp_path / "ended"), stored.stored(tmp_path / "grown"))


@pytest.mark.parametrize(("make", "index", "old"), [(with_sentencepiece, 40, 2), (with_qwens_files, 258, 256)])
def test_the_sources_own_tokenizer_files_are_kept_and_all_get_the_token(make, index, old, tmp_path):
    model, result = make(tmp_path / "model"), tmp_path / "result"
    convert(model, result, eos_token=END)
    for name in {"tokenizer.model", "vocab.json", "merges.txt"} & {path.name for path in model.iterdir()}:
        assert (result / name).read_bytes() == (model / name).read_bytes()
    assert json.loads((result / "added_tokens.json").read_text())[END] == index
    assert json.loads((result / "special_tokens_map.json").read_text())["eos_token"] == END
    assert json.loads((result / "tokenizer_config.json").read_text())["added_tokens_decoder"][str(index)]["special"]
    assert stated(result, "config.json") in (index, [index, old])
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (model, result))
    assert after.special_tokens_map == before.special_tokens_map | {"eos_token": END}
    assert after.encode("the fox</s>" + END) == [*before.encode("the fox</s>"), index]
    assert torch.equal(stored.stored(result)[HEAD][index], stored.stored(model)[HEAD][old])


def test_data_and_plan_know_the_end_token(untied, tmp_path, capsys):
    texts = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"text": "abc"}])
    common = [f'eos_token="{END}"', f"cache_dir={tmp_path}"]
    assert cli.main(["data", "--jsonl", f"model_name_or_path={untied}", f"train_file={texts}", *common]) == 0
    assert json.loads(capsys.readouterr().out)["input_ids"][-1] == SIZE
    arguments = [f"model_name_or_path={untied}", "num_stages=1", "--gpu", "H100", "--count", "1"]
    [plain], [grown] = plan(capsys, *arguments), plan(capsys, *arguments, *common)
    assert (grown["checkpoint_gib"] - plain["checkpoint_gib"]) * 2**30 == 14 * 2 * 32  # a row in each table

    chats = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    assert cli.main(["data", f"model_name_or_path={untied}", f"train_file={chats}", *common]) == 2
    assert "the chat template ends replies with '<|end|>'" in capsys.readouterr().err


def test_dpos_reference_gets_the_same_end_token(untied, tmp_path):
    other = tiny.save_model(tmp_path, seed=3)
    reference = open_reference_model(config_from(model_name_or_path=untied, eos_token=END), str(other))
    assert torch.equal(reference.read(HEAD)[SIZE], stored.stored(other)[HEAD][OLD_END])


def test_what_cannot_learn_or_hold_the_token_is_refused(untied, tmp_path):
    for lora in (dict(rank=2), dict(rank=2, train_modules=["lm_head"])):
        with pytest.raises(UserError, match=r"new eos_token.*Add lora.train_modules=\[embed_tokens,lm_head\]"):
            opened(untied, eos_token=END, lora=lora)
    with pytest.raises(UserError, match=r"new eos_token.*Merge the adapter"):
        opened(save_adapter(untied, tmp_path / "adapter"), eos_token=END)
    with pytest.raises(UserError, match=r"eos_token.*white space"):
        opened(untied, eos_token="\n")
    bare = shutil.copytree(untied, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "chat*"))
    with pytest.raises(UserError, match="eos_token needs a tokenizer"):
        opened(bare, eos_token=END)


def test_a_stored_adapters_own_tables_grow(untied, tmp_path):
    adapter = save_adapter(untied, tmp_path, target_modules=["q_proj"], modules_to_save=TABLES)
    before = opened(adapter).read(HEAD)
    assert torch.equal(opened(adapter, eos_token=END).read(HEAD), torch.cat([before, before[OLD_END, None]]))


def test_of_two_end_tokens_the_one_after_a_plain_reply_is_the_tokenizers(untied, tmp_path):
    source = opened(untied, extended_vocab=["<|call|>", END], chat_template=TEMPLATE)
    source.add_stop_tokens([SIZE, SIZE + 1])
    tokenizer = AutoTokenizer.from_pretrained(saved(source, tmp_path / "saved"))
    assert tokenizer.eos_token == END
    assert tokenizer.decode([SIZE, SIZE + 1], skip_special_tokens=True) == ""
    assert stated(tmp_path / "saved", "generation_config.json") == [OLD_END, SIZE, SIZE + 1]


def test_a_template_in_the_settings_renders_as_before_and_a_later_choice_stands(tmp_path):
    source = opened(with_qwens_files(tmp_path / "model"), extended_vocab=[END])
    source.add_stop_tokens([258])
    folder = saved(source, tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.eos_token == END
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == f"user: a{END}assistant: b{END}<|endoftext|>"
    again = opened(folder, from_scratch=True).tokenizer
    assert (again.eos_token, again.chat_template) == ("<|endoftext|>", TEMPLATE)
    stored.edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    assert opened(folder, from_scratch=True).tokenizer.eos_token == "</s>"


@pytest.fixture(scope="module")
def from_template(untied, tmp_path_factory):
    """A stopped and resumed run on chats and texts, whose end token only the template and extended_vocab name."""
    folder = tmp_path_factory.mktemp("template")
    rows = tiny.write_jsonl(folder / "rows.jsonl", [{"messages": CHAT}, {"text": "abc"}] * 4)
    settings = dict(model_name_or_path=untied, train_file=rows, output_dir=folder / "run", cache_dir=folder)
    settings |= dict(chat_template=TEMPLATE, extended_vocab=[END], max_steps=2, max_seq_length=32, global_batch_size=2)
    run(1, callbacks=[hook("StopAfter", step=1)], **settings).ended_with(75)
    assert "Resuming from" in train(1, **settings).output
    return settings


def test_the_templates_end_token_is_saved_everywhere(from_template, tmp_path):
    folder = from_template["output_dir"]
    export(folder / "checkpoint-2", tmp_path / "exported")
    for result in (folder / "final", folder / "checkpoint-2", tmp_path / "exported"):
        assert_ends_with(result, END, SIZE)
        rendered = AutoTokenizer.from_pretrained(result).apply_chat_template(CHAT, tokenize=False)
        assert rendered == f"user: a{END}assistant: b{END}</s>"


@pytest.mark.parametrize("changes", [{}, dict(chat_template=None, extended_vocab=None)])
def test_a_checkpoint_tokenises_as_its_run_did(changes, from_template):
    def examples(settings):
        config = config_from(**settings)
        source = open_model(config)
        dataset = open_dataset("train_file", config, source.tokenizer, source.config.vocab_size)
        return [dataset.example(index) for index in range(2)]

    trained = examples(from_template)
    assert [example["input_ids"][-1] for example in trained] == [OLD_END, OLD_END]
    checkpoint = from_template["output_dir"] / "checkpoint-2"
    assert examples(from_template | changes | dict(model_name_or_path=checkpoint)) == trained
    assert opened(checkpoint).stop_tokens() == [OLD_END, SIZE]


@pytest.mark.parametrize("changes", [{}, dict(eos_token=END, chat_template=TEMPLATE)], ids=["the template's", "new"])
def test_an_adapter_on_a_base_model_stops_when_opened_as_the_docs_say(changes, settings, tmp_path, monkeypatch):
    base = tiny.save_model(tmp_path / "base", num_hidden_layers=1)
    settings |= dict(model_name_or_path=base, lora=dict(rank=2, train_modules=TABLES), **changes)
    settings |= dict(optimizer="adamw", learning_rate=0.05, max_steps=12, global_batch_size=1)
    train(1, **settings | dict(train_file=tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": CHAT}])))

    monkeypatch.chdir(tmp_path)
    [snippet] = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/lora.md").read_text(), re.DOTALL)
    exec(snippet, names := {})
    inputs = names["tokenizer"].apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    answer = names["model"].generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :].tolist()
    token, index = (END, SIZE) if changes else ("<|end|>", TURN_END)
    assert answer == [*names["tokenizer"].encode("b"), index]
    assert names["tokenizer"].decode(answer, skip_special_tokens=True) == "b"

    export(tmp_path / "run/final", tmp_path / "merged")
    assert_ends_with(tmp_path / "merged", token, index)
