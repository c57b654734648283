"""Tokenizers in the files that published models have, and a template that ends replies with a new token."""

import io
import json

import sentencepiece
from tokenizers import pre_tokenizers

from . import tiny

END = "<|eot|>"
# Like Phi-3's, it has one token after each turn and `eos_token` after the last.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% else %}{{ eos_token }}{% endif %}"
)


def _without_tokenizer(folder, **changes):
    tiny.save_model(folder, num_hidden_layers=1, **changes)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    return folder


def with_sentencepiece(folder):
    """As LLaMA 1 has it: no tokenizer.json, and the special tokens in a file of their own."""
    _without_tokenizer(folder, vocab_size=40, bos_token_id=1, eos_token_id=2)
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
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", "legacy": False}))
    special = {"bos_token": "<s>", "eos_token": {"content": "</s>", "normalized": False}, "pad_token": "<unk>"}
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    return folder


def with_qwens_files(folder):
    """As transformers 4 saved them: added tokens in three files, and the template in the settings."""
    _without_tokenizer(folder, model_type="qwen2", vocab_size=264, eos_token_id=[256])
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    added = {"<|endoftext|>": 256, "</s>": 257}
    flags = dict(lstrip=False, rstrip=False, single_word=False, normalized=False, special=True)
    special = {"eos_token": "<|endoftext|>", "additional_special_tokens": ["</s>"]}
    contents = {
        "vocab.json": vocabulary,
        "added_tokens.json": added,
        "special_tokens_map.json": special,
        "tokenizer_config.json": special
        | {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {index: {"content": token} | flags for token, index in added.items()},
            "chat_template": TEMPLATE,
        },
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return folder
