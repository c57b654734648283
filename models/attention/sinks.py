"""Attention sinks on torch's variable-length flash kernel, which knows none.

A sink adds one term to the softmax's denominator. So the kernel's output only needs scaling, by a factor that follows
from its log-sum-exp. Its backward pass rebuilds the weights from the log-sum-exp that it is given, so with the
corrected one, and the corrected output, it gives the right gradients. `varlen_attn` has no gradient through the
log-sum-exp, which is why its two operators are called here directly.
"""

from typing import Any

import torch
from torch import Tensor


def varlen_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, lengths: tuple, scale: float, before: int
) -> Tensor:
    """`lengths` are flash attention's four. `before` is the number of earlier tokens that one sees, or -1 for all."""
    options = {"scale": scale, "window_size_left": before, "window_size_right": 0}
    return _WithSinks.apply(query, key, value, sinks, lengths, options)


class _WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, lengths: tuple, options: dict[str, Any]
    ) -> Tensor:
        dropout, is_causal, returns_mask = 0.0, True, False
        output, sums, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *lengths, dropout, is_causal, returns_mask, **options
        )
        with_sinks = sums.logaddexp(sinks.float().unsqueeze(1))  # [heads, tokens]
        output = (output * (sums - with_sinks).exp().T.unsqueeze(2)).to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, output, with_sinks, sinks)
        ctx.rest, ctx.options = (*lengths, dropout, is_causal, *random_state), options
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, with_sinks, sinks), gradient = ctx.saved_tensors, gradients[0].contiguous()
        for_inputs = torch.ops.aten._flash_attention_backward(
            gradient, query, key, value, output, with_sinks, *ctx.rest, **ctx.options
        )
        along = (gradient.float() * output).sum(2).T
        for_sinks = -((sinks.float().unsqueeze(1) - with_sinks).exp() * along).sum(1)
        return *for_inputs, for_sinks.to(sinks.dtype), None, None
