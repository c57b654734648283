"""A thread of rank 0 that hears from every rank's watchdog, and decides how the job ends.

When one rank fails, the collectives of its neighbours raise too, and a launcher may signal the rest. If each rank
reported for itself, the cause would be lost among its effects, and the exit statuses would differ. So every watchdog
reports here, over a TCP connection of its own that works when gloo and NCCL no longer do. After the first bad news the
coordinator waits briefly for more, and picks the cause: a rank that vanished outranks the crashes that follow from it.
It then sends all ranks the same result. It also passes on stop requests, and declares a stall when no rank has made
progress for `stall_seconds`.

The price of one message and one status is that wait: half a second, or ten after an error that looks like the effect of
a lost peer. Rank 0 is also a single point of failure, so the watchdogs end their ranks themselves when it is lost.
"""

import contextlib
import os
import queue
import secrets
import socket
import time
from dataclasses import asdict, dataclass, replace

from pipetune.general_util.errors import EXIT_FAILED, EXIT_STOPPED
from pipetune.launch.control import messages, network
from pipetune.launch.control.exit_status import JobResult, name_ranks
from pipetune.launch.control.messages import Connection, Message, in_background
from pipetune.launch.control.rank_env import RankEnv

JOIN_SECONDS = 300
"""How long ranks wait for each other at the start."""
LEAVE_SECONDS = 5
"""How long the coordinator waits for the ranks to acknowledge the result."""
_TICK_SECONDS = 0.25
_LONGEST_TICK_SECONDS = 1.0  # A longer tick means that the process was suspended, which is no stall.
_HEARTBEAT_SECONDS = 1.0
# When a rank dies, its neighbours' collectives raise at the same moment. Wait a little to hear of the cause.
_SETTLE_SECONDS = 0.5
_SETTLE_SECONDS_AFTER_NETWORK_ERROR = 10
_NETWORK_ERRORS = ("by peer", "Broken pipe", "gloo/transport", "DistNetworkError", "ncclRemoteError")


@dataclass
class _Member:
    connection: Connection
    host: str
    node: str
    working: bool = False
    stall_exempt: bool = False
    connected: bool = True
    finished: JobResult | None = None


class Coordinator:
    def __init__(self, env: RankEnv, stall_seconds: float, composed: Message) -> None:
        """`composed` goes to the ranks once all have joined. In the store, anyone could read its secrets."""
        self._listener = network.listen(env)
        self._composed = composed
        os.register_at_fork(after_in_child=self._listener.close)
        self.port: int = self._listener.getsockname()[1]
        self.token = secrets.token_hex(16)
        self._size = env.size
        self._stall_seconds = stall_seconds
        self._events: queue.SimpleQueue[tuple[Connection, Message]] = queue.SimpleQueue()
        self._members: dict[int, _Member] = {}
        self._ranks: dict[Connection, int] = {}
        self._stop: Message | None = None
        self._failures: dict[int, Message] = {}
        self._lost: dict[int, bool] = {}  # by rank: whether it fell silent, instead of closing its connection
        self._idle = 0.0  # seconds since any rank made progress
        self._decide_at: float | None = None
        in_background(self._accept)
        in_background(self._run)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # The listener is shut down once all have joined.
            while True:
                self._admit(Connection(self._listener.accept()[0]))

    def _admit(self, peer: Connection) -> None:
        peer.listen(lambda message: self._events.put((peer, message)))

    def _run(self) -> None:
        result, next_beat = None, 0.0
        while result is None:
            before = time.monotonic()
            if before >= next_beat:  # If rank 0 freezes, the others notice by this message's absence.
                next_beat = before + _HEARTBEAT_SECONDS
                self._broadcast("alive")
            with contextlib.suppress(queue.Empty):
                self._handle(*self._events.get(timeout=_TICK_SECONDS))
            self._idle += min(time.monotonic() - before, _LONGEST_TICK_SECONDS)
            result = self._failure() or self._success()
            if result is None and (result := self._stall()):
                self._broadcast("stalled")
        self._broadcast("end", result=asdict(result))
        self._await_departures()

    def _broadcast(self, kind: str, **fields: object) -> None:
        for member in self._members.values():
            member.connection.send(kind, **fields)

    def _handle(self, peer: Connection, message: Message) -> None:
        kind = message["kind"]
        if peer not in self._ranks:
            if kind == "hello" and message.get("token") == self.token and message["rank"] not in self._members:
                self._welcome(peer, message)
            else:
                peer.hang_up()
            return
        rank = self._ranks[peer]
        member = self._members[rank]
        if kind == "progress":
            member.working, member.stall_exempt, self._idle = message["working"], message["stall_exempt"], 0.0
        elif kind == "stop" and self._stop is None and self._decide_at is None:
            self._stop = message
            self._broadcast("stop", reason=message["reason"])
        elif kind == "finished":
            member.finished, member.stall_exempt, self._idle = JobResult(**message["result"]), False, 0.0
        elif kind == "failed":
            secondary = message["crashed"] and any(sign in message["result"]["message"] for sign in _NETWORK_ERRORS)
            self._failures.setdefault(rank, message)
            self._decide_within(_SETTLE_SECONDS_AFTER_NETWORK_ERROR if secondary else _SETTLE_SECONDS)
        elif kind == "closed":
            member.connected, self._lost[rank] = False, message["silent"]
            self._decide_within(_SETTLE_SECONDS)

    def _decide_within(self, seconds: float) -> None:
        self._decide_at = min(time.monotonic() + seconds, self._decide_at or float("inf"))

    def _welcome(self, peer: Connection, hello: Message) -> None:
        """Admits a rank. Once all have joined, tells each the hosts' names and rank 0's settings."""
        self._ranks[peer] = hello["rank"]
        self._members[hello["rank"]] = _Member(peer, hello["host"], hello["node"])
        if len(self._members) < self._size:
            return
        self._listener.shutdown(socket.SHUT_RDWR)
        members = [self._members[rank] for rank in range(self._size)]
        namesakes = {
            one.host for one in members for other in members if one.host == other.host and one.node != other.node
        }
        for member in members:
            member.host += f"#{member.node}" if member.host in namesakes else ""
        self._broadcast("welcome", hosts=[member.host for member in members], composed=self._composed)

    def _failure(self) -> JobResult | None:
        """The job's result if a rank has failed and the wait for further reports is over, or else None."""
        if self._decide_at is None:
            return None
        if len(self._members) < self._size and self._idle < JOIN_SECONDS:
            return None  # A rank that has yet to join would find nobody to tell it that the job is over.
        if len(self._failures.keys() | self._lost.keys()) < self._size and time.monotonic() < self._decide_at:
            return None
        rank, first = next(iter(self._failures.items()), (0, None))
        # When a rank dies, its neighbours' collectives raise, and its launcher sends them SIGTERM.
        if first is None or (self._lost and (first["crashed"] or first["result"]["status"] == EXIT_STOPPED)):
            return JobResult(EXIT_FAILED, self._describe_loss())
        result, host = JobResult(**first["result"]), self._members[rank].host
        if result.status == EXIT_STOPPED:
            return self._stopped(result)
        if first["crashed"]:
            return replace(result, message=f"rank {rank} on {host} failed:\n{result.message}")
        alike = sum(failure["result"] == first["result"] for failure in self._failures.values())
        if alike < self._size and any(member.host != host for member in self._members.values()):
            return replace(result, message=f"{result.message}\n(from rank {rank} on {host})")
        return result

    def _describe_loss(self) -> str:
        by_host: dict[str, list[int]] = {}
        for rank in self._lost:
            by_host.setdefault(self._members[rank].host, []).append(rank)
        return "\n".join(describe_loss(ranks, host, self._lost[ranks[0]]) for host, ranks in by_host.items())

    def _success(self) -> JobResult | None:
        """The job's result if every rank has finished or stopped in an orderly way, or else None."""
        results = [member.finished for _, member in sorted(self._members.items()) if member.finished]
        if len(results) < self._size:
            return None
        return self._stopped(max(results, key=lambda result: result.status))

    def _stopped(self, result: JobResult) -> JobResult:
        return replace(result, preempted=self._stop["preempted"]) if result.status and self._stop else result

    def _stall(self) -> JobResult | None:
        """The job's result if the start-up or the work has exceeded its time limit, or else None."""
        members = self._members.values()
        if self._decide_at is not None:
            return None
        if len(members) < self._size or not all(member.working for member in members):
            return JobResult(EXIT_FAILED, self._describe_late_start()) if self._idle > JOIN_SECONDS else None
        if any(member.stall_exempt for member in members):
            self._idle = 0.0
        if not 0 < self._stall_seconds < self._idle:
            return None
        return stalled(f"no rank made progress for {self._stall_seconds:g} seconds")

    def _describe_late_start(self) -> str:
        if missing := [rank for rank in range(self._size) if rank not in self._members]:
            return (
                f"{name_ranks(missing)} did not join within {JOIN_SECONDS} seconds. Check that every host has started "
                "and can reach the first host on all TCP ports."
            )
        return (
            f"The ranks could not connect to each other within {JOIN_SECONDS} seconds. Open all TCP ports between the "
            "hosts, or name their network interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        )

    def _await_departures(self) -> None:
        """Holds every rank until all know the result, so that none mistakes another's exit for a new failure."""
        waiting = {member.connection for member in self._members.values() if member.connected}
        deadline = time.monotonic() + LEAVE_SECONDS
        with contextlib.suppress(queue.Empty):
            while waiting:
                peer, message = self._events.get(timeout=max(deadline - time.monotonic(), 0))
                if message["kind"] == "closed":
                    waiting.discard(peer)
        for member in self._members.values():
            member.connection.hang_up()


def stalled(sign: str) -> JobResult:
    """The result of a stalled job. `sign` says how the stall showed."""
    return JobResult(
        EXIT_FAILED,
        f"The job has stalled: {sign}. Each rank's stack is in its log, under output_dir/logs. "
        "If a step can take that long, raise stall_seconds.",
    )


def describe_loss(ranks: list[int], host: str, silent: bool) -> str:
    if silent:
        return (
            f"{host} ({name_ranks(ranks)}) has not answered for {messages.LOST_SECONDS} seconds: "
            "the host is down, or the link to it is cut."
        )
    return (
        f"{name_ranks(ranks)} on {host} died without an error message, as when a process is killed or its host runs "
        "out of memory. See output_dir/logs on that host."
    )
