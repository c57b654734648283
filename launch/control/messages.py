"""Small JSON messages between the processes of a job, a line each."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any

Message = dict[str, Any]
"""A JSON object with a `kind`. The last that a connection delivers is of the kind "closed"."""
Receiver = Callable[[Message], object]

LOST_SECONDS = 30
"""A host that has not answered for this long is taken for dead."""
READ_BYTES = 2**16
_KEEPALIVE_SECONDS = 2
BACKLOG = 4096
"""The connections that may wait at a listening socket, since all ranks arrive at once."""


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def in_background(function: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True, name=function.__qualname__)
    thread.start()
    return thread


def lines_of(read: Callable[[int], bytes]) -> Iterable[bytes]:
    # A buffered file would not do: a background thread would still hold its lock when the interpreter exits.
    begun: list[bytes] = []  # A line may be long, so its parts are joined only once.
    while data := read(READ_BYTES):
        *ends, rest = data.split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun.clear()
        begun.append(rest)


def deliver(read: Callable[[int], bytes], receive: Receiver) -> None:
    """Pass on messages until the stream ends. Other lines, such as a login script's greeting, are dropped."""
    silent = False
    try:
        for line in lines_of(read):
            try:
                message = json.loads(line)
            except ValueError:
                continue
            if isinstance(message, dict) and "kind" in message:
                receive(message)
    except OSError as error:
        silent = not isinstance(error, ConnectionError)
    receive({"kind": "closed", "silent": silent})


class Connection:
    """A socket that carries messages. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            _keep_alive(connection)
        os.register_at_fork(after_in_child=connection.close)  # A forked worker would hide this process's death.

    def listen(self, receive: Receiver) -> None:
        in_background(deliver, self.socket.recv, receive)

    def send(self, kind: str, **fields: Any) -> None:
        """Sends a message, and never raises: the listener gets "closed" if the connection has ended."""
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(encode(kind, **fields))

    def hang_up(self) -> None:
        """Send no more. The other end hears "closed"."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)


def _keep_alive(connection: socket.socket) -> None:
    """Turns on TCP keep-alive. The kernels exchange these probes, so a busy process is never taken for dead."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS),
        (socket.TCP_KEEPINTVL, _KEEPALIVE_SECONDS),
        (socket.TCP_KEEPCNT, LOST_SECONDS // _KEEPALIVE_SECONDS),
        (socket.TCP_USER_TIMEOUT, LOST_SECONDS * 1000),  # milliseconds
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
