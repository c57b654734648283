"""Tensors that lie end to end in memory, and so are one without a copy.

q, k and v stay parameters of their own, under Hugging Face's names, so each can be frozen, adapted, split and saved
alone. They are loaded end to end, and ZeRO's flat buffers keep that order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def adjacent(tensors: Sequence[Tensor]) -> Tensor | None:
    """A view of them all, joined along their first dimension and outside autograd, if they lie so."""
    first = tensors[0].detach()
    if len(tensors) == 1:
        return first
    end, size = first.data_ptr(), 0
    for tensor in tensors:
        if tensor.data_ptr() != end or not tensor.is_contiguous():
            return None
        end, size = end + tensor.nbytes, size + tensor.numel()
    if tensors[-1].untyped_storage() is not first.untyped_storage():  # Two allocations may be neighbours by chance.
        return None
    return first.as_strided((size,), (1,)).view(-1, *first.shape[1:])


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """That view, or else a copy: under ZeRO-3, or where only some of them train."""
    view = adjacent(tensors)
    return torch.cat([tensor.detach() for tensor in tensors]) if view is None else view


def lay_end_to_end(parameters: Sequence[nn.Parameter]) -> None:
    """Moves them into one allocation. Not if only some train: ZeRO would move those again, and leave holes."""
    if len(parameters) > 1 and len({parameter.requires_grad for parameter in parameters}) == 1:
        for parameter, part in zip(parameters, joined(parameters).split(list(map(len, parameters))), strict=True):
            parameter.data = part
