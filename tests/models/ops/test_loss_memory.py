"""The head holds one chunk of logits at a time, as the forecast of memory assumes."""

import weakref

import pytest
import torch

from pipetune.models.ops import loss


@pytest.mark.parametrize("method", ["__call__", "token_losses", "score"])
def test_a_chunks_logits_are_gone_before_the_next_ones_exist(method, monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 4 * 64)
    head, chunks, labels = loss.HeadLoss(), [], torch.zeros(12, dtype=torch.long)

    def raw_logits(hidden, weight):
        assert not any(earlier() is not None for earlier in chunks)
        chunks.append(weakref.ref(logits := hidden @ weight.T))
        return logits

    head.raw_logits = raw_logits
    outputs = torch.randn(12, 8, requires_grad=True), torch.randn(64, 8)
    getattr(head, method)(outputs, labels if method == "__call__" else loss.Targets(torch.arange(12), labels))
    assert len(chunks) == 3
