"""Which checkpoints lead up to the present state of a run, and which were left behind.

Every start of training opens a line. A checkpoint belongs to the line that wrote it, and stays part of the run until
a later line starts from an earlier step. Each manifest carries the lines before it, so a disk that was away for a
while cannot pass its checkpoints off as the newest.
"""

import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Branch:
    id: str
    from_step: int
    started: int  # milliseconds since 1970, and later than every line that was in sight
    chosen: bool  # by resume=null or a named checkpoint, not by resume=auto


@dataclass(frozen=True)
class History:
    lines: tuple[Branch, ...] = ()

    @property
    def started(self) -> int:
        return self.lines[-1].started if self.lines else 0

    def includes(self, writer: "History", step: int) -> bool:
        """Does this history lead through what the last line of `writer` saved at `step`?"""
        ids = [line.id for line in self.lines]
        if not writer.lines or writer.lines[-1].id not in ids:
            return False
        return all(step <= later.from_step for later in self.lines[ids.index(writer.lines[-1].id) + 1 :])

    def rivals(self, other: "History") -> bool:
        """Is `other` a separate run, which nobody chose to give up for this one?"""
        if {line.id for line in self.lines} & {line.id for line in other.lines}:
            return False
        return not any(line.chosen and line.started > other.started for line in self.lines)

    def continued(self, from_step: int, chosen: bool, after: int) -> "History":
        started = max(time.time_ns() // 1_000_000, self.started + 1, after + 1)
        return History((*self.lines, Branch(uuid.uuid4().hex, from_step, started, chosen)))

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(line) for line in self.lines]

    @classmethod
    def from_json(cls, rows: Any) -> Self:
        return cls(
            tuple(
                Branch(str(row["id"]), int(row["from_step"]), int(row["started"]), bool(row["chosen"])) for row in rows
            )
        )


def newest(histories: Iterable[History]) -> History:
    return max(histories, key=lambda history: (history.started, repr(history)), default=History())
