"""Choosing each sequence's next token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from pipetune.general_util.config.schema import Generation
from pipetune.models.arch.param_names import GENERATION_CONFIG
from pipetune.models.source import ModelSource

# What changes even a greedy answer of transformers' `generate`, each with the value that does not.
_NEUTRAL = {
    "repetition_penalty": 1,
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}


def note_unapplied_settings(source: ModelSource) -> list[str]:
    given = source.files.json(GENERATION_CONFIG) if GENERATION_CONFIG in source.files.names else {}
    names = [name for name, neutral in _NEUTRAL.items() if given.get(name) not in (None, neutral)]
    note = f"The model's {GENERATION_CONFIG} sets {', '.join(names)}, which pipetune does not apply."
    return [note] if names else []


def choose_tokens(logits: Tensor, settings: Generation, seeds: Sequence[Sequence[int]]) -> list[int]:
    """`logits` is [sequences, vocabulary] in fp32. A row's draw follows from its own seeds, and from nothing else."""
    if not settings.temperature:
        return logits.argmax(dim=1).tolist()
    # With the greatest at 0, no temperature is too small.
    scores = (logits - logits.amax(dim=1, keepdim=True)) / max(settings.temperature, torch.finfo(logits.dtype).tiny)
    if settings.top_k:
        scores = TopKLogitsWarper(settings.top_k)(None, scores)
    if settings.top_p < 1:
        scores = TopPLogitsWarper(settings.top_p)(None, scores)
    noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
    for row, numbers in zip(noise, seeds, strict=True):
        generator.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0]))
        row.uniform_(torch.finfo(noise.dtype).tiny, 1, generator=generator)
    # Gumbel noise, not a point on the cumulative sum, which rounding in any earlier token would shift.
    return (scores - noise.log_().neg_().log_()).argmax(dim=1).tolist()
