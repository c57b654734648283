"""A copy of a rank's part of a checkpoint in host memory, so that training can go on while it is written."""

from collections.abc import Callable

import torch

from pipetune.checkpoint.format.safetensors_writer import Content

from .writer import Files


class Snapshot:
    """Holds one copy at a time, and reuses its buffers: fresh memory costs more than the copying does."""

    def __init__(self, progress: Callable[[], None]) -> None:
        self._progress = progress
        self._buffers: dict[tuple[str, str], torch.Tensor] = {}

    def take(self, files: Files) -> list[tuple[str, Content]]:
        """Copies every tensor to host memory, over the previous copy, and returns the files with those copies."""
        spare, self._buffers = self._buffers, {}
        copies: list[tuple[str, Content]] = []
        gpus: set[torch.device] = set()
        for name, content in files:
            if not isinstance(content, bytes):
                gpus.update(tensor.device for tensor in content.values() if tensor.is_cuda)
                content = {key: self._copy((name, key), tensor, spare) for key, tensor in content.items()}
            copies.append((name, content))
            self._progress()
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return copies

    def release(self) -> None:
        self._buffers = {}

    def _copy(
        self, key: tuple[str, str], tensor: torch.Tensor, spare: dict[tuple[str, str], torch.Tensor]
    ) -> torch.Tensor:
        buffer = spare.pop(key, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._buffers[key] = buffer.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        return buffer
