"""The thread that uploads complete folders while training goes on. Every rank runs one, and they work in lockstep."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from pipetune.checkpoint.format import file_names, run_layout
from pipetune.checkpoint.format.manifest import Damaged, Manifest
from pipetune.checkpoint.store.disks import Disks, run_and_agree
from pipetune.checkpoint.store.s3_mirror import S3Mirror
from pipetune.general_util.console import Console
from pipetune.general_util.distributed import Channel
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.remote.retry import Progress


class _Interrupted(PipetuneError):
    """An upload has been interrupted for a more urgent one."""


@dataclass
class Upload:
    name: str
    manifest: Manifest
    senders: dict[str, int]  # the rank that uploads each file

    @property
    def urgency(self) -> tuple[bool, int]:
        """The sort key of the queue. The newest checkpoint is highest, since a lost host would cost that one."""
        return self.name != file_names.FINAL, self.manifest.step or 0


class Uploader:
    def __init__(
        self,
        mirror: S3Mirror,
        disks: Disks,
        channel: Channel,
        console: Console,
        before_manifest: Callable[[], None],
        after: Callable[[Upload, bool], None],
    ) -> None:
        """`before_manifest` runs on rank 0. `after` runs on every rank, and is told whether the upload arrived."""
        self._mirror, self._disks, self._channel, self._console = mirror, disks, channel, console
        self._before_manifest, self._after = before_manifest, after
        self._changed = threading.Condition()
        self._waiting: dict[str, Upload] = {}
        self._awaited_since: float | None = None
        self._closed = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="uploader", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> list[str]:
        """The names of the folders that are not uploaded yet, most urgent first."""
        with self._changed:
            return sorted(self._waiting, key=lambda name: self._waiting[name].urgency, reverse=True)

    def add(self, *uploads: Upload) -> None:
        """Queues uploads. All ranks must add the same ones, but need not do so at the same time."""
        with self._changed:
            self._waiting.update({upload.name: upload for upload in uploads})
            self._changed.notify_all()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def drain(self) -> None:
        """Waits for every upload.

        The hosts may be about to go, so an upload under way makes room for a newer checkpoint, and goes on after it.
        An outage is now retried only for PIPETUNE_S3_PATIENCE seconds, and no longer without end.
        """
        with self._changed:
            self._awaited_since = time.monotonic()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._failure or not self._waiting)
            self._awaited_since = None
        self.check()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            idle = not self._waiting or self._failure
        if idle:  # A busy thread may be waiting for a rank that is gone.
            self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._closed)
                    if self._closed:
                        return
                self._until_one_is_done()
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _until_one_is_done(self) -> None:
        """Tries the most urgent upload that all ranks know of, and retries until one has arrived or is damaged."""
        progresses: dict[str, Progress] = defaultdict(Progress)
        failing = False
        while not self._closed:
            known = self._channel.gather(self.waiting)
            upload = self._waiting[next(name for name in known[0] if all(name in names for names in known))]
            awaited_since, progress = self._awaited_since, progresses[upload.name]
            progress.begin_attempt()
            try:
                self._send(upload, progress)
                self._console.note(f"Uploaded {self._mirror.root / upload.name}")
                if failing:
                    self._console.say(f"S3 is back: uploaded {self._mirror.root / upload.name}")
                return self._done(upload, arrived=True)
            except Damaged as error:
                self._alert(f"{error} {upload.name} is not uploaded.")
                return self._done(upload, arrived=False)
            except _Interrupted:
                self._console.note(f"The upload of {upload.name} waits for that of a newer checkpoint.")
            except PipetuneError as error:
                first, failing = not failing, True
                left = math.inf
                if awaited_since:  # Only attempts that began during `drain` count towards giving up.
                    left = 0 if isinstance(error, UserError) else progress.note_failure()
                if (left := max(self._channel.gather(left))) <= 0:  # One host's progress counts for all.
                    raise type(error)(
                        f"{error}\nNot uploaded: {', '.join(self.waiting)}. Everything is saved in "
                        f"{self._disks.folder}. Once that is fixed, the same command with resume=auto completes "
                        "the upload."
                    ) from error
                (self._alert if first else self._console.note)(f"{error} {upload.name} will be uploaded later.")
                self._pause(min(progress.next_pause(), left), awaited_since)

    def _pause(self, seconds: float, awaited_since: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._awaited_since != awaited_since, seconds)

    def _send(self, upload: Upload, progress: Progress) -> None:
        name, manifest, channel = upload.name, upload.manifest, self._channel
        folder, first = self._disks.folder / name, channel.rank == 0
        mine = [file for file, rank in upload.senders.items() if rank == channel.rank]

        def yield_to_newer() -> None:
            if self._awaited_since and self.waiting[0] != name:
                raise _Interrupted(name)

        def check() -> None:
            for start in range(0, len(mine), run_layout.CHECKS_AT_ONCE):
                yield_to_newer()
                files = mine[start : start + run_layout.CHECKS_AT_ONCE]
                for file, fault in run_layout.faults(folder, manifest, files).items():
                    if fault:
                        raise Damaged(f"{folder / file} {fault}.")
                progress.note_bytes()

        def send() -> None:
            try:
                (self._mirror.root / name).upload(rest, folder, progress, yield_to_newer)
            except PipetuneError:
                yield_to_newer()  # boto3 wraps the error that this raised as a callback.
                raise

        def close() -> None:
            self._before_manifest()
            self._mirror.close(name, manifest)

        run_and_agree(channel, self._mirror.check_claim, first)  # This fails early in an outage, before any checksums.
        run_and_agree(channel, check)
        (arrived,) = run_and_agree(channel, lambda: self._mirror.open(name, manifest), first)
        rest = [file for file in mine if file not in arrived]
        run_and_agree(channel, send, bool(rest))
        run_and_agree(channel, close, first)

    def _done(self, upload: Upload, arrived: bool) -> None:
        self._after(upload, arrived)
        with self._changed:
            del self._waiting[upload.name]
            self._changed.notify_all()

    def _alert(self, text: str) -> None:
        if self._channel.rank == 0:
            self._console.alert(text)
