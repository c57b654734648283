"""A callback that is careless with its key."""

import json
import os
from pathlib import Path

import psutil


class Teller:
    """Each rank prints the key, and writes it to `folder` beside the addresses on which the rank listens."""

    def __init__(self, key, folder, crashes=False):
        self.key, self.folder, self.crashes = key, Path(folder), crashes

    def on_step(self, event):
        print(f"my key is {self.key}")
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        told = {"key": self.key, "listening": listening, "nccl": os.environ.get("NCCL_SOCKET_IFNAME")}
        (self.folder / f"told-{event.rank}.json").write_text(json.dumps(told))
        if self.crashes:
            event.engine.world.channel.barrier()
            raise ValueError(f"refused {self.key}")
