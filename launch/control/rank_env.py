"""Where a launcher has put this rank, read from the environment."""

import os
import socket
from dataclasses import dataclass

from pipetune.general_util.errors import UserError

HOST_VARIABLE = "PIPETUNE_HOST"
"""This host's name in messages, in place of the system's."""
LISTENER_VARIABLE = "PIPETUNE_LISTENER"
"""An inherited socket that already listens on MASTER_PORT, so that nobody else can take the port first."""
AGENT_VARIABLE = "PIPETUNE_AGENT"
"""The Unix socket of this host's agent. It is set only under a `pipetune` command."""


@dataclass(frozen=True)
class RankEnv:
    rank: int
    size: int
    local_rank: int
    local_size: int
    node: str
    """The launcher's number for this host. Two hosts may have one name."""
    host: str
    master_address: str
    master_port: int

    @property
    def one_host(self) -> bool:
        return self.local_size == self.size


def read_rank_env() -> RankEnv:
    """The rank's place, as an agent, DeepSpeed's launcher or torchrun sets it. Without one, this is the only rank."""
    environment = os.environ
    host = environment.get(HOST_VARIABLE) or socket.gethostname()
    if "RANK" not in environment:
        return RankEnv(0, 1, 0, 1, "", host, "127.0.0.1", 0)
    try:
        return RankEnv(
            rank=int(environment["RANK"]),
            size=int(environment["WORLD_SIZE"]),
            local_rank=int(environment["LOCAL_RANK"]),
            local_size=int(environment.get("LOCAL_SIZE") or environment.get("LOCAL_WORLD_SIZE") or 1),
            node=environment.get("CROSS_RANK") or environment.get("GROUP_RANK") or "",
            host=host,
            master_address=environment["MASTER_ADDR"],
            master_port=int(environment["MASTER_PORT"]),
        )
    except (KeyError, ValueError) as error:
        raise UserError(
            "RANK is set, so WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT must be too, as a launcher sets them. "
            "Start the run with `pipetune train`, deepspeed or torchrun."
        ) from error
