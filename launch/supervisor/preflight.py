"""What a host finds out about itself before a job starts."""

import contextlib
import hashlib
import ipaddress
import os
import socket
import sys
from importlib import metadata

import psutil

from pipetune.general_util.package import source_files
from pipetune.launch.control.messages import in_background, listen_everywhere

_PACKAGES = (
    "pipetune",
    "torch",
    "deepspeed",
    "transformers",
    "tokenizers",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
)
_CONNECT_SECONDS = 10


def versions() -> dict[str, str]:
    """The versions that must be the same on every host. pipetune's has a digest, since two checkouts may differ."""
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.read_bytes())
    found = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "(not installed)"
    found["pipetune"] += f" (code {digest.hexdigest()[:8]})"
    return found


def own_addresses() -> list[str]:
    """Where other hosts may reach this one. The address at which ssh found it comes first."""
    addresses = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    for entries in psutil.net_if_addrs().values():
        addresses += [entry.address for entry in entries if entry.family == socket.AF_INET]
    return [address for address in dict.fromkeys(addresses) if not ipaddress.ip_address(address).is_loopback]


class Beacon:
    """Holds the master port until the job starts, and answers with a token by which other hosts recognise this one."""

    def __init__(self, port: int, word: str) -> None:
        self._listener = listen_everywhere(port)
        self._thread = in_background(self._answer, word.encode())

    def _answer(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, contextlib.suppress(OSError):
                    connection.sendall(word)

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()


def find_beacon(addresses: list[str], port: int, word: str) -> str | None:
    """The first of the addresses at which the first host's Beacon answers, or None."""
    for address in addresses:
        with contextlib.suppress(OSError), socket.create_connection((address, port), _CONNECT_SECONDS) as connection:
            if connection.recv(len(word)) == word.encode():
                return address
    return None
