"""Watching EC2's instance metadata for the notice that comes two minutes before a spot instance is taken."""

import sys
import time
from collections.abc import Callable

from pipetune.general_util.errors import EXIT_STOPPED, UserError
from pipetune.general_util.remote import instance_metadata

POLL_SECONDS = 5.0  # as AWS recommends
_FAILURES_BEFORE_WARNING = 3


def required_endpoint(host: str) -> str:
    if (endpoint := instance_metadata.endpoint()) is None:
        raise UserError(
            f"spot_notice=true needs the instance metadata, which AWS_EC2_METADATA_DISABLED turns off on {host}. "
            "Unset that variable, or set spot_notice=false."
        )
    return endpoint


def watch_for_notice(endpoint: str, on_notice: Callable[[], object], warn: Callable[[str], object]) -> None:
    """Polls until the notice comes, and then calls `on_notice` once."""
    failures = 0
    while True:
        try:
            if _notice_given(endpoint):
                on_notice()
                return
            failures = 0
        except instance_metadata.FAULTS as error:
            failures += 1
            if failures == _FAILURES_BEFORE_WARNING:
                warn(f"spot_notice: cannot read the instance metadata at {endpoint} ({error}). Still trying.")
        time.sleep(POLL_SECONDS)


def notice_stands() -> bool:
    """Whether this instance has had its notice. Unreadable metadata gives False; `watch_for_notice` reports it."""
    try:
        return (endpoint := instance_metadata.endpoint()) is not None and _notice_given(endpoint)
    except instance_metadata.FAULTS:
        return False


def _notice_given(endpoint: str) -> bool:
    return instance_metadata.has(endpoint, "spot/instance-action")


if __name__ == "__main__":  # train.sbatch runs this on each node, to learn why the job has stopped.
    sys.exit(EXIT_STOPPED if instance_metadata.is_expected() and notice_stands() else 0)
