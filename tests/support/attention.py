"""Packed attention against the textbook formula with a block-diagonal mask."""

import torch

from pipetune.models.attention.packed import Boundaries


def assert_like_masked_attention(kernel, seed, device, dtype, tolerance):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 70, (5,)).tolist()
    positions = torch.cat([torch.arange(length) for length in lengths])
    given = [torch.randn(len(positions), heads, 32).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    gradient = torch.randn(len(positions), 4, 32).to(dtype)
    output = kernel(*given, Boundaries.from_positions(positions.to(device)), 0.2, 0.0)
    found = [output, *torch.autograd.grad(output, given, gradient.to(device))]

    exact = [part.detach().cpu().double().requires_grad_() for part in given]
    query, key, value = exact[0], exact[1].repeat_interleave(2, 1), exact[2].repeat_interleave(2, 1)
    example = (positions == 0).cumsum(0)
    hidden = ~(example[:, None] == example[None, :]).tril()
    scores = (torch.einsum("qhd,khd->hqk", query, key) * 0.2).masked_fill(hidden, -torch.inf)
    plain = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    for ours, theirs in zip(found, [plain, *torch.autograd.grad(plain, exact, gradient.double())], strict=True):
        assert (ours.cpu() - theirs).norm() <= tolerance * theirs.norm()
