"""Tokenizers, added tokens and chat templates, and the model that is saved with them."""

import io
import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from pipetune.checkpoint.conversion import convert
from pipetune.checkpoint.open_model import open_model
from pipetune.general_util.config.loading import config_from
from pipetune.general_util.errors import UserError
from pipetune.models.arch.param_names import EMBEDDING, HEAD
from pipetune.models.tokenizer.vocabulary import read_chat_template, read_tokens
from support import stored, tiny

SIZE = tiny.VOCAB_SIZE


def opened(folder, **settings):
    return open_model(config_from(model_name_or_path=folder, **settings))


def saved_tokenizer(source, folder):
    for name, content in source.side_files(source.dtype).items():
        (folder / name).write_bytes(content)
    return AutoTokenizer.from_pretrained(folder)


def test_a_tokenizer_without_a_pad_token_gets_none(untied):
    source = opened(untied)
    assert source.tokenizer.pad_token is None
    assert len(source.tokenizer) == source.config.vocab_size == SIZE
    assert source.side_files(source.dtype)["tokenizer.json"] == (untied / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_new_tokens_grow_the_model_as_transformers_does(kind, request, tmp_path):
    model = request.getfixturevalue(kind)
    convert(model, tmp_path / "grown", extended_vocab=["<tool>", "naïve word", "<tool>", "a", "<s>"])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "grown")
    assert len(tokenizer) == SIZE + 2
    assert tokenizer.encode("<tool>naïve word") == [SIZE, SIZE + 1]
    assert tokenizer.decode([SIZE, SIZE + 1], skip_special_tokens=True) == "<tool>naïve word"
    assert tokenizer.chat_template == tiny.CHAT_TEMPLATE

    expected = stored.load(model)
    torch.manual_seed(0)
    expected.resize_token_embeddings(SIZE + 2)  # around the mean, with a spread near 1e-6
    grown = stored.load(tmp_path / "grown")
    assert grown.config.vocab_size == SIZE + 2
    torch.testing.assert_close(grown.state_dict(), expected.state_dict(), atol=3e-5, rtol=0)
    for name in (EMBEDDING, HEAD):
        assert torch.equal(grown.state_dict()[name][:SIZE], expected.state_dict()[name][:SIZE])


def test_tokens_that_only_the_tokenizer_has_grow_the_model(untied, tmp_path):
    folder = shutil.copytree(untied, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    stored.edit_json(folder / "config.json", pad_token_id=SIZE)
    source = opened(folder, extended_vocab=["<new>"])
    assert source.config.vocab_size == SIZE + 2
    old = stored.stored(untied)[HEAD]
    torch.testing.assert_close(source.read(HEAD), torch.cat([old, old.mean(0).expand(2, -1)]))


def test_new_tokens_take_spare_rows_first(tmp_path):
    model = tiny.save_model(tmp_path, vocab_size=SIZE + 4)
    old = stored.stored(model)[EMBEDDING]
    assert torch.equal(opened(model).read(EMBEDDING), old)
    expected = old.clone()
    expected[SIZE] = old[:SIZE].mean(0)
    torch.testing.assert_close(opened(model, extended_vocab=["<new>"]).read(EMBEDDING), expected)


def test_tokens_that_a_model_already_has_keep_their_trained_rows(untied, tmp_path):
    convert(untied, tmp_path / "grown", extended_vocab=["<new>"])
    trained = {name: tensor + torch.randn_like(tensor) for name, tensor in stored.stored(tmp_path / "grown").items()}
    (tmp_path / "grown" / "manifest.json").unlink()
    folder = stored.with_tensors(tmp_path / "grown", tmp_path / "trained", trained)
    stored.assert_same_bits(stored.read_all(opened(folder, extended_vocab=["<new>"])), trained)


def test_a_sentencepiece_model_alone_is_a_tokenizer(untied, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = shutil.copytree(untied, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "chat*"))
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog"] * 9),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=40,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode("the lazy fox")
    source = opened(folder, extended_vocab=["<new>"])
    for tokenizer in (opened(folder).tokenizer, source.tokenizer, saved_tokenizer(source, tmp_path)):
        assert tokenizer.encode("the lazy fox", add_special_tokens=False) == expected


@pytest.mark.parametrize("tokens", [None, ["<new>"]])
def test_the_users_template_replaces_the_models_and_is_saved(untied, tmp_path, tokens):
    folder = shutil.copytree(untied, tmp_path / "model")
    stored.edit_json(folder / "tokenizer_config.json", chat_template="{{ 'older' }}")
    source = opened(folder, chat_template="{{ messages[0].content }}!", extended_vocab=tokens)
    for tokenizer in (source.tokenizer, saved_tokenizer(source, tmp_path)):
        assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"


def test_a_model_without_a_tokenizer_opens_but_takes_no_tokens(untied, tmp_path):
    folder = shutil.copytree(untied, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "chat*"))
    assert opened(folder).tokenizer is None
    with pytest.raises(UserError, match="extended_vocab needs a tokenizer"):
        opened(folder, extended_vocab=["<new>"])
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match=f"tokenizer in {folder} cannot be loaded"):
        opened(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    tokens = ["<a>", "é\u2028x", "two words"]
    for name, text in [("tokens.txt", "\n".join([*tokens, "", ""])), ("tokens.json", json.dumps(tokens, indent=1))]:
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        assert read_tokens(str(tmp_path / name)) == tokens
    (tmp_path / "chat.jinja").write_text(tiny.CHAT_TEMPLATE, encoding=encoding, newline=newline)
    assert read_chat_template(str(tmp_path / "chat.jinja")) == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokens.txt", b"<a>\n<b> \n", "line 2"),
        ("tokens.txt", b"\n\n", "no tokens"),
        ("tokens.txt", "é".encode("latin-1"), "not UTF-8"),
        ("tokens.txt", None, "write a list"),
        ("tokens.json", b'{"<a>": 1}', "list of tokens"),
        ("tokens.json", b'["<a>",]', "not valid JSON"),
    ],
)
def test_a_doubtful_token_file_is_refused(tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"extended_vocab.*{words}"):
        read_tokens(str(tmp_path / name))


def test_a_template_that_is_neither_text_nor_file_is_refused():
    with pytest.raises(UserError, match="chat_template: cannot read the file chatml"):
        read_chat_template("chatml")
