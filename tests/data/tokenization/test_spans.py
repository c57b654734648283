"""The tokens of a stretch of text, against the tokenizer's own list of offsets."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pipetune.data.chat.template import Rendered
from pipetune.data.tokenization.text_encoder import tokenise_rendered

WORDS = [
    "a",
    "The",
    " the",
    " ",
    "  ",
    "\n",
    "\0",
    "é",
    "e\u0301",
    "\xa0",
    "\xad",
    "ﬁ",
    "数",
    "🙂",
    "Ġ",
    "<é>",
    "<end>",
]


@cache
def tokenizer_that(quirk):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=quirk == "adds a space")
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = [] if quirk == "lacks bytes" else pre_tokenizers.ByteLevel.alphabet()
    # Too few merges for all: some tokens end inside a character.
    trainer = trainers.BpeTrainer(vocab_size=264, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["The the the 数数数 🙂 é"], trainer)
    strips = quirk == "strips"
    tokenizer.add_special_tokens(["<é>", AddedToken("<end>", lstrip=strips, rstrip=strips)])
    if quirk == "normalises":
        tokenizer.normalizer = normalizers.NFKC()
    return tokenizer


@st.composite
def passages(draw):
    text = "".join(draw(st.lists(st.sampled_from(WORDS), max_size=8)))
    edges = sorted(draw(st.lists(st.integers(0, len(text)), max_size=6)))
    return Rendered(text, list(zip(edges[::2], edges[1::2], strict=False)))


def expected(tokenizer, passage):
    encoding = tokenizer.encode(passage.text)
    stripping = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.rstrip}

    def only_swallows(token, start):
        first, last = encoding.offsets[token]
        return encoding.ids[token] in stripping and first < start and passage.text[start:last].isspace()

    overlapping = [
        [
            token
            for token, (first, last) in enumerate(encoding.offsets)
            if first < end and start < last and not only_swallows(token, start)
        ]
        for start, end in passage.replies
    ]
    return encoding.ids, overlapping


def found(tokenised):
    return [(ids, [list(range(*span)) for span in replies]) for ids, replies in tokenised]


@pytest.mark.parametrize("quirk", ["is plain", "adds a space", "lacks bytes", "strips", "normalises"])
@settings(max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])
@given(st.lists(passages(), min_size=1, max_size=4))
def test_a_reply_is_the_tokens_that_overlap_it(quirk, batch):
    tokenizer = tokenizer_that(quirk)
    assert found(tokenise_rendered(tokenizer, batch)) == [expected(tokenizer, passage) for passage in batch]


def test_replies_are_located_among_characters_of_any_width():
    text = "".join(map(chr, [*range(0x900), *range(0x1000, 0xD800, 0x1000), *range(0xE000, 0x110000, 0x1000)])) + "<é>"
    tokenizer, passage = tokenizer_that("is plain"), Rendered(text, [(170, 175), (2000, len(text))])
    assert found(tokenise_rendered(tokenizer, [passage])) == [expected(tokenizer, passage)]
