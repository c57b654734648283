"""The devices and links that a run has, or is planned for."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from pipetune.general_util.config.schema import Config
from pipetune.general_util.distributed import World
from pipetune.general_util.hardware.gpus import Gpu, find_gpu, named_gpu

GIB = 2**30
USUAL_NETWORK = 100e9 / 8
LOOPBACK = 1e9
TYPICAL_GPU = "A100 80GB"  # for one that is not listed: choosing a layout needs only the ratios of its rates


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[str, ...]  # of each rank
    gpu: Gpu | None  # None is a CPU
    device_bytes: float  # that a rank may use
    host_bytes: float
    network: float = USUAL_NETWORK  # bytes a second, out of each host

    @property
    def aim(self) -> float:
        """The bytes that the auto settings fill at most. The rest is for the forecast's error."""
        return 0.92 * self.device_bytes

    def within(self, config: Config) -> "Cluster":
        return replace(self, device_bytes=config.device_memory_gb * GIB) if config.device_memory_gb else self

    def link(self, first: int, second: int, users: int = 1) -> float:
        """Bytes a second between two ranks, when `users` ranks of a host send at once."""
        if self.hosts[first] != self.hosts[second]:
            return min(self.network / users, self.gpu.link_gb * 1e9 if self.gpu else math.inf)
        return self.gpu.link_gb * 1e9 if self.gpu else LOOPBACK


def local_cluster(device: torch.device, ranks: int) -> Cluster:
    """Whole sizes and not what is free now, so that the same command makes the same plan."""
    hosts, host_bytes = ("",) * ranks, _host_bytes()
    if device.type != "cuda":
        return Cluster(hosts, None, host_bytes / ranks, host_bytes)
    gpu = find_gpu(torch.cuda.get_device_name(device)) or named_gpu(TYPICAL_GPU)
    return Cluster(hosts, gpu, torch.cuda.get_device_properties(device).total_memory, host_bytes)


def cluster_of(world: World) -> Cluster:
    """Collective. With mixed devices, all count as the smallest."""
    own = local_cluster(world.device, world.hosts.count(world.hosts[world.rank]))
    machines = world.channel.gather(own)
    smallest = min(machines, key=lambda machine: machine.device_bytes)
    return replace(smallest, hosts=tuple(world.hosts), host_bytes=min(machine.host_bytes for machine in machines))


def _host_bytes() -> int:
    """A container may have less than its host."""
    limits = [psutil.virtual_memory().total]
    for path in map(Path, ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]):
        if path.is_file() and (text := path.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)
