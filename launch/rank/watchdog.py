"""A thread in each rank that listens for stop requests and faults, and ends the process when the job fails.

A time-out on collectives cannot tell a dead peer from one that loads or saves for an hour, and a rank that waits in a
collective runs no Python. So collectives have no practical time-out, and this thread watches instead. It keeps a TCP
connection to the coordinator on rank 0, and reports its rank's progress, stop requests and errors. The coordinator
decides how the job ends, and tells every watchdog. After a failure the watchdog kills its process's children and calls
`os._exit`, since the main thread may never return.

Three timers catch a hang, each a little later than the one before. The coordinator ends the job when no rank has made
progress for `stall_seconds`. A watchdog ends its rank when the coordinator has been silent for that long. And
faulthandler's timer, which needs no GIL, ends a process in which native code blocks this thread too.

The price is that a failed rank runs no `finally` blocks or exit handlers. Nothing that is stored relies on them.
"""

import contextlib
import faulthandler
import json
import os
import queue
import socket
import threading
import time
from dataclasses import asdict
from typing import Any, NoReturn

from pipetune.general_util.config.schema import Config
from pipetune.general_util.console import Console
from pipetune.general_util.errors import EXIT_FAILED, EXIT_STOPPED, PipetuneError, Stopped
from pipetune.general_util.heartbeat import Vitals
from pipetune.launch.control import spot_notice
from pipetune.launch.control.exit_status import INTERRUPTED, JobResult, result_of
from pipetune.launch.control.messages import Connection, Message, in_background
from pipetune.launch.control.rank_env import AGENT_VARIABLE, RankEnv
from pipetune.launch.control.signals import Interrupts, describe_signal, hear_signals, kill_descendants
from pipetune.launch.control.stop_file import StopFile

from . import coordinator

_TICK_SECONDS = 0.25
# Seconds past stall_seconds. They order the timers: the coordinator's, then the watchdogs', then faulthandler's.
_SILENT_COORDINATOR_MARGIN = 5
_FROZEN_MARGIN = 10
_LONGEST_TIMER_SECONDS = 2**30  # A longer time-out overflows in faulthandler.


class Watchdog:
    """The thread, and the main thread's handle on it. Other threads reach it only through its queue of events."""

    def __init__(self, env: RankEnv, console: Console) -> None:
        self.vitals = Vitals()
        self.task_logs: str | None = None
        """Where a job with a task keeps its logs, in place of output_dir."""
        self._working = False
        self._env, self._console = env, console
        self._events: queue.SimpleQueue[tuple[str, Message]] = queue.SimpleQueue()
        self._settings: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._welcome: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[JobResult] = queue.SimpleQueue()
        self._coordinator: Connection | None = None
        self._agent: Connection | None = None
        self._stop_file: StopFile | None = None
        self._stall_seconds = 0.0
        self._hosts = [env.host] * env.size
        self._all_joined = False
        self._timer_lock = threading.Lock()
        self._coordinator_silence = 0.0
        self._interrupts = Interrupts()
        self._stop_announced = self._preempted = False
        self._outcome: JobResult | None = None
        self._reported: tuple[int, bool, bool] | None = None
        hear_signals(lambda number: self._post("signal", number=number), self._note_signal)
        self.vitals.on_result = lambda value: print(json.dumps(value), file=console.terminal, flush=True)
        if address := os.environ.pop(AGENT_VARIABLE, None):
            self._agent = agent = _reach_agent(address)
            self.vitals.on_begin = lambda: agent.send("began")
            self.vitals.on_result = lambda value: agent.send("delivery", value=value)
            self._agent.listen(lambda message: self._events.put(("agent", message)))
        in_background(self._run)

    # For the main thread.

    def settings_from_supervisor(self) -> dict[str, Any] | None:
        """The settings that the agent sends, once they have arrived. None under another launcher."""
        return self._settings.get() if self._agent else None

    def watch(self, config: Config) -> None:
        """Starts to watch for `pipetune stop` and spot notices, and takes the stall time-out from the config."""
        self._stall_seconds = config.stall_seconds
        if config.output_dir and self.vitals.task is None:
            self._stop_file = StopFile(config.output_dir)
        if config.spot_notice and self._env.local_rank == 0 and self.vitals.task is None:  # A task has nothing to save.
            endpoint = spot_notice.required_endpoint(self._env.host)
            reason = f"an EC2 spot notice for {self._env.host}"
            in_background(
                spot_notice.watch_for_notice, endpoint, lambda: self._post("notice", reason=reason), self._console.alert
            )

    def join(self, connection: socket.socket, token: str) -> Message:
        """Blocks until every rank has joined the coordinator."""
        peer = Connection(connection)
        peer.send("hello", token=token, rank=self._env.rank, host=self._env.host, node=self._env.node)
        self._coordinator = peer
        peer.listen(lambda message: self._events.put(("coordinator", message)))
        return self._welcome.get()

    def begin_work(self) -> None:
        """Ends the start-up, which has a time limit of its own. From now on `stall_seconds` applies."""
        self._working = True
        self._reset_frozen_timer()

    def finish(self, error: BaseException | None) -> JobResult:
        """Reports how this rank's work ended, and waits for the others. Returns only if all ended in an orderly way."""
        result = result_of(error) if error else JobResult(0)
        if error is None or isinstance(error, Stopped):
            self._post("finished", result=asdict(result))
        else:
            self._console.note(result.text)
            self._post("failed", result=asdict(result), crashed=not isinstance(error, PipetuneError))
        return self._ended.get()

    def _note_signal(self, number: int) -> None:
        self.vitals.stop_request = self.vitals.stop_request or describe_signal(number)

    def _post(self, kind: str, **fields: Any) -> None:
        self._events.put(("self", {"kind": kind, **fields}))

    # The watchdog's own thread.

    def _run(self) -> None:
        handlers = {"self": self._handle_self, "coordinator": self._handle_coordinator, "agent": self._handle_agent}
        next_poll = 0.0
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    source, message = self._events.get(timeout=_TICK_SECONDS)
                    if source == "coordinator" and message["kind"] == "end":
                        return self._leave(JobResult(**message["result"]))
                    handlers[source](message)
                if time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + _TICK_SECONDS
                    self._poll()
        except Exception as error:  # Without this thread, nothing could end the rank.
            self._end_alone(result_of(error))

    def _handle_self(self, message: Message) -> None:
        kind = message.pop("kind")
        if kind == "signal":
            self._interrupts.note(message["number"])
            if self._interrupts.repeated:
                self._fail(INTERRUPTED)
            else:
                self._ask_to_stop(describe_signal(message["number"]))
        elif kind == "notice":
            self._preempted = self.vitals.stop_request is None
            self._ask_to_stop(message["reason"])
        elif self._coordinator:
            self._outcome = JobResult(**message["result"]) if kind == "finished" else None
            self._coordinator.send(kind, **message)
        else:
            self._end_alone(JobResult(**message["result"]))

    def _handle_coordinator(self, message: Message) -> None:
        self._coordinator_silence = 0.0
        if message["kind"] == "welcome":
            self._hosts, self._all_joined = message["hosts"], True
            self._welcome.put(message)
        elif message["kind"] == "stop":
            self.vitals.stop_request = self.vitals.stop_request or message["reason"]
            self._stop_announced = True
            if not self._has_nothing_to_save():
                self._console.say(f"Asked to stop by {message['reason']}: finishing this step, then saving.")
        elif message["kind"] == "stalled":
            self._dump_stacks()
        elif message["kind"] == "closed":
            self._end_without_coordinator(
                JobResult(EXIT_FAILED, coordinator.describe_loss([0], self._hosts[0], message["silent"]))
            )

    def _handle_agent(self, message: Message) -> None:
        if message["kind"] == "settings":
            self.vitals.task, self.task_logs = message["task"], message["logs"]
            self._settings.put(message["settings"])
        elif message["kind"] == "stop":
            self._ask_to_stop(message["reason"])
        elif message["kind"] == "closed":
            self._end_alone(JobResult(EXIT_FAILED, "The supervisor is gone."))

    def _poll(self) -> None:
        vitals = self.vitals
        if self._stop_file and self._stop_file.requested():
            self._ask_to_stop(StopFile.REASON)
        if vitals.stop_request and self._has_nothing_to_save():
            when = " before training began" if vitals.task is None else ""
            self._fail(JobResult(EXIT_STOPPED, f"Stopped by {vitals.stop_request}{when}.", self._preempted))
        stall_exempt = bool(vitals.patient)
        state = (vitals.progress, self._working, stall_exempt)
        if self._coordinator and state != self._reported:
            self._reported = state
            self._coordinator.send("progress", working=self._working, stall_exempt=stall_exempt)
        if self._working:  # Counting ticks, not reading the clock, leaves out time spent suspended.
            self._coordinator_silence += _TICK_SECONDS
        if self._stall_seconds and self._coordinator_silence > self._stall_seconds + _SILENT_COORDINATOR_MARGIN:
            self._dump_stacks()
            self._end_without_coordinator(coordinator.stalled(f"rank 0 on {self._hosts[0]} is frozen"))
        self._reset_frozen_timer()

    def _has_nothing_to_save(self) -> bool:
        return bool(self.vitals.interruptible) or not self._working or self.vitals.task is not None

    def _reset_frozen_timer(self) -> None:
        """Restarts faulthandler's timer, which fires only if native code holds the GIL and so blocks this thread."""
        if self._stall_seconds and self._working:
            with self._timer_lock:
                faulthandler.dump_traceback_later(
                    min(self._stall_seconds, _LONGEST_TIMER_SECONDS) + _FROZEN_MARGIN, exit=True, file=2
                )

    def _dump_stacks(self) -> None:
        self._console.note("The job has stalled. This rank's threads:")
        faulthandler.dump_traceback(2)

    def _ask_to_stop(self, reason: str) -> None:
        self.vitals.stop_request = self.vitals.stop_request or reason
        if self._coordinator and not self._stop_announced:
            self._stop_announced = True
            self._coordinator.send("stop", reason=reason, preempted=self._preempted)

    def _fail(self, result: JobResult) -> None:
        if self._coordinator is None or not self._all_joined:
            self._end_alone(result, report=self._env.local_rank == 0)
        self._coordinator.send("failed", result=asdict(result), crashed=False)

    def _leave(self, result: JobResult) -> None:
        assert self._coordinator
        faulthandler.cancel_dump_traceback_later()
        self._announce(result, report=self._env.rank == 0, agreed=True)
        self._coordinator.hang_up()
        with contextlib.suppress(queue.Empty):
            while self._events.get(timeout=2 * coordinator.LEAVE_SECONDS)[1]["kind"] != "closed":
                pass
        if self._outcome is None or result.status not in (0, EXIT_STOPPED):
            _exit_now(result.status)  # The main thread may sit in a collective for ever.
        self._ended.put(result)

    def _end_without_coordinator(self, result: JobResult) -> NoReturn:
        rank = self._env.rank
        self._end_alone(result, report=self._hosts[rank] not in self._hosts[1:rank])  # One rank reports on each host.

    def _end_alone(self, result: JobResult, report: bool = True) -> NoReturn:
        self._announce(result, report, agreed=False)
        _exit_now(result.status)

    def _announce(self, result: JobResult, report: bool, agreed: bool) -> None:
        if result.status:
            self._console.mute()
            self._console.note(f"The job has ended. {result.text}")
        if self._agent:  # The supervisor hears from all ranks, and reports once.
            self._agent.send("job_result", result=asdict(result), agreed=agreed)
        elif report and result.message:
            self._console.last_words(result.text)


def _reach_agent(address: str) -> Connection:
    """Connects to this host's agent, and takes over the stdout and stderr that lead to the user."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect("\0" + address)
        output, errors = socket.recv_fds(connection, bufsize=1, maxfds=2)[1]
    except (OSError, ValueError):
        os._exit(EXIT_FAILED)  # The job ended while this process was starting.
    for number, descriptor in ((1, output), (2, errors)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return Connection(connection)


def _exit_now(status: int) -> NoReturn:
    try:
        kill_descendants()
    finally:
        os._exit(status)
