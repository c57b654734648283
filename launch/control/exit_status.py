"""How a rank or a job ended."""

import traceback
from dataclasses import dataclass

from pipetune.general_util.errors import EXIT_FAILED, EXIT_STOPPED, Interrupted, PipetuneError, Stopped, UserError
from pipetune.general_util.redaction import redacted


@dataclass(frozen=True)
class JobResult:
    """An exit status, with the message that explains it."""

    status: int
    message: str = ""
    preempted: bool = False
    """The job stopped because a host is being taken away, not because its user asked."""

    @property
    def text(self) -> str:
        return self.message if self.status in (0, EXIT_STOPPED, INTERRUPTED.status) else f"error: {self.message}"

    def raise_unless_done(self) -> None:
        kinds = {kind.exit_status: kind for kind in (UserError, Stopped, Interrupted)}
        if self.status:
            raise kinds.get(self.status, PipetuneError)(self.message)

    @property
    def worth_retrying(self) -> bool:
        return self.status == EXIT_FAILED or self.preempted


def status_after_signal(number: int) -> int:
    """The exit status that a shell reports for a process which this signal has ended."""
    return 128 + number


INTERRUPTED = JobResult(
    Interrupted.exit_status, "Stopped at once by a second Ctrl-C. Steps since the last save are lost."
)


def result_of(error: BaseException) -> JobResult:
    """The result of a job that ends with this error. Only an unexpected one gets a traceback."""
    if isinstance(error, PipetuneError):
        return JobResult(error.exit_status, redacted(str(error)))
    return JobResult(EXIT_FAILED, redacted("".join(traceback.format_exception(error)).rstrip()))


def name_ranks(ranks: list[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, sorted(ranks)))}"
