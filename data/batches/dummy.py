"""The data of a middle stage, which needs neither inputs nor labels."""

from .loader import MicroBatch, Position, Share


class DummyLoader:
    """Stands in for a `StepLoader`, and opens no file."""

    def __init__(self, share: Share) -> None:
        self.share = share

    def step(self, position: Position) -> list[MicroBatch]:
        return [MicroBatch.empty() for _ in range(self.share.micro_batches)]
