"""Copying files between the disks of a job's hosts, through its channel and in bounded memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pipetune.checkpoint.format import run_layout
from pipetune.checkpoint.format.manifest import Manifest
from pipetune.checkpoint.format.safetensors_writer import writing
from pipetune.general_util.distributed import Channel
from pipetune.general_util.errors import PipetuneError

BUFFER_BYTES = 32 * 2**20


class Move(NamedTuple):
    name: str
    sender: int
    receiver: int


def transfer(
    moves: Sequence[Move],
    manifest: Manifest,
    source: Path,
    target: Path,
    channel: Channel,
    progress: Callable[[], None],
) -> None:
    """Copies files from `source` on their senders to `target` on their receivers, and verifies them.

    All ranks pass the same moves, whose common order rules out a deadlock. A failure is raised after the last move.
    """
    failures: list[PipetuneError] = []

    def read_buffers(name: str) -> Iterator[bytes]:
        try:
            with (source / name).open("rb") as file:
                yield from iter(lambda: file.read(BUFFER_BYTES), b"")
        except OSError as error:
            failures.append(PipetuneError(f"Cannot read {source / name}: {error.strerror}."))

    def receive_buffers(sender: int) -> Iterator[bytearray]:
        while buffer := channel.receive(sender):
            yield buffer

    for name, sender, receiver in moves:
        if channel.rank == receiver:
            stream = read_buffers(name) if sender == receiver else receive_buffers(sender)
            try:
                _store(target / name, stream, progress)
                run_layout.sync_entries(target, [name])
                if fault := manifest.files[name].fault(target / name):
                    raise PipetuneError(f"The copy {target / name} from rank {sender} {fault}.")
            except PipetuneError as error:
                failures.append(error)
                for _ in stream:  # The sender is still sending.
                    progress()
        elif channel.rank == sender:
            for buffer in read_buffers(name):
                channel.send(buffer, receiver)
            channel.send(b"", receiver)
    if failures:
        raise failures[0]


def _store(path: Path, stream: Iterator[bytes] | Iterator[bytearray], progress: Callable[[], None]) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for buffer in stream:
                file.write(buffer)
                progress()
            file.flush()
            os.fsync(file.fileno())
