"""Released names of `pipetune.data` that nothing in it needs any more."""

import codecs
from collections.abc import Sequence

from tokenizers import Tokenizer

from pipetune.data.chat.template import Rendered
from pipetune.data.tokenization.text_encoder import Tokenised, tokenise_rendered

# The modules whose source did not count towards the token cache's key. The key now holds a version instead of source.
AFTER_THE_CACHE = ("dataset", "dummy", "loader", "mixing", "packing", "preview")

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class SpanFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, passages: Sequence[Rendered]) -> list[Tokenised]:
        return tokenise_rendered(self._tokenizer, passages)
