"""Which sequences each micro-batch of a replica holds. One that ends makes room for a prompt that waits."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from pipetune.general_util.config.schema import Generation
from pipetune.models.attention.kv_cache import TokenSpan

PROMPT_TOKENS_AT_ONCE = 4096
"""Bounds a pass's activations. A longer prompt is read whole, with no other."""


@dataclass
class _Sequence:
    number: int
    prompt: list[int]
    room: int
    answer: list[int] = field(default_factory=list)


class Batcher:
    def __init__(
        self, prompts: dict[int, list[int]], slots: int, settings: Generation, stop_ids: Collection[int], limit: int
    ) -> None:
        """`prompts` are by number. A prompt and its answer together have at most `limit` tokens."""
        self.answers: dict[int, list[int]] = {}
        self._count = len(prompts)
        self._waiting = deque(
            _Sequence(number, prompt, min(settings.max_new_tokens, limit - len(prompt)))
            for number, prompt in prompts.items()
        )
        self._slots: list[list[_Sequence]] = [[] for _ in range(slots)]
        self._size = min(settings.batch_size, -(-len(prompts) // slots))  # few prompts are spread over all slots
        self._stop_ids = set(stop_ids)

    @property
    def finished(self) -> bool:
        return len(self.answers) == self._count

    def extend(self, slot: int, tokens: list[int]) -> None:
        """Take the tokens that the head chose for this slot's last pass."""
        sequences = self._slots[slot]
        for row, (sequence, token) in reversed(list(enumerate(zip(sequences, tokens, strict=True)))):
            sequence.answer.append(token)
            if token in self._stop_ids or len(sequence.answer) == sequence.room:
                self.answers[sequence.number] = sequence.answer
                sequences[row] = sequences[-1]  # so that only one row of the cache moves
                sequences.pop()

    def next_pass(self, slot: int) -> tuple[list[TokenSpan], list[int]]:
        """The spans, and their tokens in one flat run."""
        sequences = self._slots[slot]
        ends = [len(sequence.prompt) + len(sequence.answer) for sequence in sequences]
        spans = [TokenSpan(sequence.number, end - 1, end) for sequence, end in zip(sequences, ends, strict=True)]
        prompt_tokens: list[int] = []
        newest = [sequence.answer[-1] for sequence in sequences]
        while self._waiting and len(sequences) < self._size:
            sequence = self._waiting[0]
            if prompt_tokens and len(prompt_tokens) + len(sequence.prompt) > PROMPT_TOKENS_AT_ONCE:
                break
            sequences.append(self._waiting.popleft())
            spans.append(TokenSpan(sequence.number, 0, len(sequence.prompt)))
            prompt_tokens += sequence.prompt
        return spans, newest + prompt_tokens
