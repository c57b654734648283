"""Tokenising a batch of texts, and finding the tokens of their replies."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

from tokenizers import Encoding, Tokenizer, decoders

from pipetune.data.chat.template import Rendered, Span

# A byte-level vocabulary writes visible bytes as themselves, and the others as the characters from 256 on.
_INVISIBLE = [byte for byte in range(256) if unicodedata.category(chr(byte)) in ("Cc", "Cf", "Zs")]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_INVISIBLE)}


class Tokenised(NamedTuple):
    input_ids: list[int]
    replies: list[Span]  # the tokens that overlap each reply


class _TokenBytes(dict[int, bytes]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        super().__init__({index: token.content.encode() for index, token in added.items()})
        self._tokenizer = tokenizer

    def __missing__(self, index: int) -> bytes:
        token = self._tokenizer.id_to_token(index)
        assert token is not None
        self[index] = token.translate(_TO_LATIN_1).encode("latin-1", "ignore")
        return self[index]


class SpanFinder:
    """Offsets take a quarter of a tokenizer's time. Tokens whose bytes spell the text exactly need none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bytes = _TokenBytes(tokenizer)
        added = tokenizer.get_added_tokens_decoder()
        self._stripping = {index for index, token in added.items() if token.rstrip}
        self._tries_bytes = isinstance(tokenizer.decoder, decoders.ByteLevel)

    def encode(self, passages: Sequence[Rendered]) -> list[Tokenised]:
        texts = [passage.text for passage in passages]
        if not self._tries_bytes and any(passage.replies for passage in passages):
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
            return [
                _by_offsets(encoding, each, self._stripping) for encoding, each in zip(encodings, passages, strict=True)
            ]
        results, misses = [], 0
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for encoding, passage in zip(encodings, passages, strict=True):
            input_ids = encoding.ids
            if not passage.replies:
                results.append(Tokenised(input_ids, []))
            elif b"".join(pieces := list(map(self._bytes.__getitem__, input_ids))) == passage.text.encode():
                results.append(Tokenised(input_ids, _by_bytes(passage.text, pieces, passage.replies)))
            else:  # the tokenizer normalises this text, or has no token for one of its bytes
                misses += 1
                encoding = self._tokenizer.encode(passage.text, add_special_tokens=False)
                results.append(_by_offsets(encoding, passage, self._stripping))
        self._tries_bytes &= 4 * misses <= len(passages)
        return results


def _by_offsets(encoding: Encoding, passage: Rendered, stripping: set[int]) -> Tokenised:
    """A few look-ups cost less than the list of all offsets."""
    input_ids, tokens, spans = encoding.ids, range(len(encoding)), []
    offsets = cast(Callable[[int], Span], encoding.token_to_chars)  # None only for a post-processor's tokens
    for start, end in passage.replies:
        first = bisect_right(tokens, start, key=lambda token: offsets(token)[1])
        # A header token such as Phi-3's swallows the white space that a reply starts with, and is still no reply.
        if first < len(tokens) and input_ids[first] in stripping:
            first += offsets(first)[0] < start and passage.text[start : offsets(first)[1]].isspace()
        spans.append((first, bisect_left(tokens, end, first, key=lambda token: offsets(token)[0])))
    return Tokenised(input_ids, spans)


def _by_bytes(text: str, pieces: list[bytes], stretches: list[Span]) -> list[Span]:
    bounds = list(accumulate(map(len, pieces), initial=0))
    position, size, sizes = 0, 0, {}
    for edge in sorted(edge for stretch in stretches for edge in stretch):
        size += len(text[position:edge].encode())
        position, sizes[edge] = edge, size
    return [(bisect_right(bounds, sizes[start]) - 1, bisect_left(bounds, sizes[end])) for start, end in stretches]
