"""The model's tokenizer, with the user's tokens and chat template, and the files that save it."""

import codecs
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..general_util.errors import UserError
from .files import ModelFiles

SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
COMPANIONS = {SETTINGS, "merges.txt", "special_tokens_map.json", "added_tokens.json", TEMPLATE}
# Arguments of from_pretrained that transformers, in some version, writes into tokenizer_config.json.
PRIVATE_SETTINGS = {
    *("name_or_path", "_name_or_path", "token", "use_auth_token", "cache_dir", "proxies", "auto_map"),
    *("is_local", "local_files_only", "trust_remote_code"),
}


@dataclass
class Vocabulary:
    tokenizer: PreTrainedTokenizerBase | None = None
    size_before: int = 0
    """One more than the highest token id, before extended_vocab."""
    size: int = 0
    files: dict[str, bytes] = field(default_factory=dict)


def open_vocabulary(
    files: ModelFiles, config: PreTrainedConfig, extended_vocab: list[str] | str | None, chat_template: str | None
) -> Vocabulary:
    tokens = read_tokens(extended_vocab)
    template = read_chat_template(chat_template) if chat_template else None
    if not files.names & VOCABULARIES:
        if tokens or template:
            key = "extended_vocab" if tokens else "chat_template"
            raise UserError(f"{key} needs a tokenizer, and {files.where} has none. Put the tokenizer's files there.")
        return Vocabulary()

    # The tokenizer keeps its own files unless tokens are added: every tool that read the source can read those.
    names = files.names & (VOCABULARIES | COMPANIONS)
    if not template:
        names |= {name for name in files.names if name.startswith("additional_chat_templates/")}
    saved = {name: files.path(name).read_bytes() for name in sorted(names)}
    if SETTINGS in saved:
        settings = files.json(SETTINGS)
        if template:
            settings.pop("chat_template", None)
        saved[SETTINGS] = _without_private_settings(settings)
    if template:
        saved[TEMPLATE] = template.encode()
    elif TEMPLATE in saved and not saved[TEMPLATE].strip():  # it would pass for a model without a template
        raise UserError(f"{files.describe(TEMPLATE)} is empty. Fetch it again, delete it or set chat_template.")
    with tempfile.TemporaryDirectory(prefix="pipetune-tokenizer-") as scratch:
        tokenizer = _load(saved, Path(scratch, "source"), config, files.where)
        known = tokenizer.get_vocab()
        size = size_before = max(known.values()) + 1
        if new := [token for token in dict.fromkeys(tokens) if token not in known]:
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in new])
            size = max(tokenizer.get_vocab().values()) + 1
            saved = _save(tokenizer, Path(scratch, "changed"))
    tokenizer.name_or_path = files.where
    return Vocabulary(tokenizer, size_before, size, saved)


def _load(saved: dict[str, bytes], folder: Path, config: PreTrainedConfig, where: str) -> PreTrainedTokenizerBase:
    for name, content in saved.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    config.to_json_file(folder / "config.json")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = " ".join(str(error).replace(str(folder), where).split())
        raise UserError(f"The tokenizer in {where} cannot be loaded: {reason}") from error


def _save(tokenizer: PreTrainedTokenizerBase, folder: Path) -> dict[str, bytes]:
    tokenizer.save_pretrained(folder)
    saved = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return dict(sorted(saved.items())) | {SETTINGS: _without_private_settings(json.loads(saved[SETTINGS]))}


def _without_private_settings(settings: dict[str, Any]) -> bytes:
    kept = {key: value for key, value in settings.items() if key not in PRIVATE_SETTINGS and not key.endswith("_file")}
    return (json.dumps(kept, indent=2, ensure_ascii=False) + "\n").encode()


def read_tokens(extended_vocab: list[str] | str | None) -> list[str]:
    if not isinstance(extended_vocab, str):
        if not all(extended_vocab or []):
            raise UserError("extended_vocab holds an empty token. Remove it.")
        return extended_vocab or []
    where = f"extended_vocab: {extended_vocab}"
    text = _read_text("extended_vocab", extended_vocab, "To give tokens directly, write a list: ['<a>','<b>'].")
    if extended_vocab.lower().endswith(".json"):
        try:
            tokens = json.loads(text)
        except ValueError as error:
            raise UserError(f"{where} is not valid JSON: {error}.") from error
        if not isinstance(tokens, list) or not all(isinstance(token, str) and token for token in tokens):
            raise UserError(f"{where} must hold a list of tokens, each a string that is not empty.")
    else:
        lines = text.split("\n")  # not splitlines, which also cuts at characters that a token may hold
        for number, line in enumerate(lines, 1):
            if line.strip() and line != line.strip():
                raise UserError(
                    f"{where}, line {number}: {line!r} starts or ends with white space. Remove it or, if it is part "
                    "of the token, give the tokens as a list in a .json file."
                )
        tokens = [line for line in lines if line.strip()]
    if not tokens:
        raise UserError(f"{where} holds no tokens. Write one token a line.")
    return tokens


def read_chat_template(chat_template: str) -> str:
    if _is_jinja(chat_template) and not os.path.isfile(chat_template):
        return chat_template
    text = _read_text("chat_template", chat_template, "Give a Jinja file or the template's own text.")
    if chat_template.lower().endswith(".json") or not _is_jinja(text):
        raise UserError(f"chat_template: {chat_template} is not a Jinja file. Give a file with the template alone.")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_text(key: str, name: str, hint: str) -> str:
    try:
        content = Path(os.path.expanduser(name)).read_bytes()
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise UserError(f"{key}: cannot read the file {name}: {error.strerror}. {hint}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{key}: {name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{key}: {name} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
