"""Released batches and targets, which held DPO's tensors in fields of their own. Imports are late, as in `layout`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import Function, released_form

REFERENCE = "reference"


def _extra(name: str) -> property:
    def put(self: Any, value: Tensor | None) -> None:
        self.extras.pop(name, None)
        self.extras.update({} if value is None else {name: value})

    return property(lambda self: self.extras.get(name), put)


def _is_no_mapping(value: Any) -> bool:
    return not isinstance(value, Mapping)


reference, sequences = _extra(REFERENCE), _extra("sequence_ids")
terms = property(lambda data: data.pairs or data.supervised)
epoch_terms = property(lambda feed: feed.pairs or feed.summary.supervised_tokens)


@reference.getter
def batch_reference(self: Any) -> Tensor | None:
    """Pairs had zeros until the reference was scored."""
    return self.extras.get(REFERENCE, torch.zeros(len(self.pairs), 2, dtype=torch.float64) if self.pairs else None)


@released_form(extras=_is_no_mapping)
def micro_batch(
    init: Function,
    self: Any,
    input_ids: Tensor,
    positions: Tensor,
    labels: Tensor,
    tokens: int,
    supervised: int,
    pairs: Sequence[int] = (),
    reference: Tensor | None = None,
) -> None:
    init(
        self,
        input_ids,
        positions,
        labels,
        tokens,
        supervised,
        pairs,
        {} if reference is None else {REFERENCE: reference},
    )


@released_form(extras=_is_no_mapping)
def from_tuple(convert: Function, inputs: Any, labels: Tensor, reference: Tensor) -> Any:
    return convert(inputs, labels, {REFERENCE: reference})


@released_form(extras=_is_no_mapping)
def targets(
    new: Function,
    cls: type,
    places: Tensor,
    labels: Tensor,
    sequences: Tensor | None = None,
    reference: Tensor | None = None,
) -> Any:
    if sequences is None or reference is None:
        return new(cls, places, labels)
    lengths = sequences.bincount(minlength=reference.numel())
    return new(cls, places, labels, {REFERENCE: reference, "sequence_ids": sequences, "reply_lengths": lengths})


@released_form()
def targets_of(
    of: Function, cls: Any, labels: Tensor, positions: Tensor | None = None, reference: Tensor | None = None
) -> Any:
    plain = of(cls, labels)
    if positions is None or reference is None:
        return plain
    return cls(plain.places, plain.labels, (positions == 0).cumsum(0)[plain.places] - 1, reference)


def set_reference(self: Any, log_probabilities: Tensor) -> None:
    self.set_extra(REFERENCE, log_probabilities)
