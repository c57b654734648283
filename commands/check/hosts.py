"""The parts of `pipetune check` that look at the hosts, their links and S3. Each is collective and yields lines."""

import filecmp
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from pipetune.general_util.distributed import World
from pipetune.general_util.errors import PipetuneError
from pipetune.general_util.remote import s5cmd
from pipetune.general_util.remote.retry import with_retries
from pipetune.general_util.remote.s3 import S3Folder
from pipetune.general_util.remote.s3_probe import probe_file
from pipetune.general_util.text import counted
from pipetune.launch.supervisor import preflight

MEGABYTE = 10**6
_GIGA = 1e9
_BITS_PER_BYTE = 8
LINK_MEGABYTES = {"cpu": (4, 32), "cuda": (16, 512)}  # the small and the large message
ENOUGH_SECONDS = 0.2  # If the small message takes this long, the large one is not sent.
S3_BYTES = 64 * MEGABYTE  # several parts, for boto3 and for s5cmd

Exchange = Callable[[torch.Tensor], bool]
"""Moves a tensor that holds this rank's number, and tells whether what arrived is right."""


def first_ranks(world: World) -> dict[str, int]:
    """Each host's lowest rank."""
    return {host: world.hosts.index(host) for host in world.hosts}


def describe_versions(world: World) -> Iterator[str]:
    """The packages' versions. The supervisor has already refused hosts on which they differ."""
    versions = preflight.versions()
    if world.device.type == "cuda":
        versions |= {"CUDA": str(torch.version.cuda), "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    yield ", ".join(f"{name} {version}" for name, version in versions.items())


def describe_devices(world: World) -> Iterator[str]:
    device, free = "CPU", None
    if world.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(world.device)
        device = f"{torch.cuda.get_device_name(world.device)} ({total / _GIGA:.0f} GB)"
    memory = f"{len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / _GIGA:.0f} GB of memory"
    reports = world.channel.gather((device, free, memory))
    for host in first_ranks(world):
        devices, frees, memories = zip(
            *(r for r, at in zip(reports, world.hosts, strict=True) if at == host), strict=True
        )
        ranks = ", ".join(f"{counted(count, 'rank')} on {name}" for name, count in Counter(devices).items())
        room = "" if None in frees else f", each with {min(frees) / _GIGA:.0f} GB free or more"
        yield f"{host}: {ranks}{room}; {memories[0]}"


def measure_links(world: World) -> Iterator[str]:
    """The bandwidth of an all-reduce, and from each host to the next, on the back end that training uses."""
    if world.size == 1:
        yield "none to measure with one rank"
        return
    # The all-reduce comes first, because NCCL wants every rank in a group's first call.
    rate = _bits_per_second(partial(_all_reduce, world), "an all-reduce", world)
    # Each rank sends this share of the message; nccl-tests calls the result bus bandwidth.
    rate *= 2 * (world.size - 1) / world.size
    yield f"all-reduce of {world.size} ranks over {dist.get_backend()}: {rate / _GIGA:.2f} Gbit/s"
    ranks = list(first_ranks(world).values())
    for sender, receiver in zip(ranks, ranks[1:] + ranks[:1], strict=True):
        if sender != receiver:
            name = f"{world.hosts[sender]} -> {world.hosts[receiver]}"
            rate = _bits_per_second(partial(_send_and_receive, sender, receiver, world), name, world)
            yield f"{name}: {rate / _GIGA:.2f} Gbit/s between two ranks"


def _all_reduce(world: World, tensor: torch.Tensor) -> bool:
    dist.all_reduce(tensor)
    return _is_all(tensor, sum(range(world.size)))


def _send_and_receive(sender: int, receiver: int, world: World, tensor: torch.Tensor) -> bool:
    if world.rank == sender:
        dist.send(tensor, receiver)
    elif world.rank == receiver:
        dist.recv(tensor, sender)
    return _is_all(tensor, sender if world.rank == receiver else world.rank)


def _is_all(tensor: torch.Tensor, value: int) -> bool:
    """Whether every element equals `value`. Reading the result also waits for the device."""
    return tensor.min().item() == tensor.max().item() == value


def _bits_per_second(exchange: Exchange, name: str, world: World) -> float:
    small, large = LINK_MEGABYTES[world.device.type]

    def timed(megabytes: int) -> float:
        tensor = torch.full(
            (megabytes * MEGABYTE // torch.float32.itemsize,), world.rank, dtype=torch.float32, device=world.device
        )
        _is_all(tensor, world.rank)
        world.channel.barrier()
        start = time.perf_counter()
        right = exchange(tensor)
        rights, seconds = zip(*world.channel.gather((right, time.perf_counter() - start)), strict=True)
        if not all(rights):
            rank = rights.index(False)
            raise PipetuneError(f"{name} gave wrong numbers to rank {rank} on {world.hosts[rank]}.")
        return max(seconds)

    timed(small)  # This makes the connections.
    if (seconds := timed(small)) >= ENOUGH_SECONDS:
        return _BITS_PER_BYTE * small * MEGABYTE / seconds
    return _BITS_PER_BYTE * large * MEGABYTE / timed(large)


def try_s3(address: str | None, folder: Path, world: World) -> Iterator[str]:
    if address is None:
        yield "not tried: give aws_output_bucket=s3://bucket/prefix"
        return
    line, warning = None, None
    if world.rank in first_ranks(world).values():
        remote = S3Folder(address) / f".check-{uuid.uuid4().hex}"
        with world.no_stall_timeout():
            speeds, warning = _round_trip(remote, folder / f"s3-{world.rank}")
        line = f"{world.hosts[world.rank]}: {S3_BYTES // MEGABYTE} MB to {address} and back {speeds}"
    lines, warnings = zip(*world.channel.gather((line, warning)), strict=True)
    yield from filter(None, lines)
    if warnings[0]:
        yield f"warning: {warnings[0]}"


def _round_trip(remote: S3Folder, folder: Path) -> tuple[str, str | None]:
    """Returns the speeds in words, and a warning about the bucket or None."""
    name = "probe"
    with_retries(lambda: remote.read(name))  # The role's credentials may take more than one try.
    with probe_file(remote, name) as warning:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.urandom(S3_BYTES))
        start = time.perf_counter()
        remote.upload([name], folder)
        uploaded = time.perf_counter()
        remote.download([name], folder / "back")
        downloaded = time.perf_counter()
    if not filecmp.cmp(folder / name, folder / "back" / name, shallow=False):
        raise PipetuneError(f"A file came back from {remote} with other bytes.")
    up, down = (S3_BYTES / MEGABYTE / seconds for seconds in (uploaded - start, downloaded - uploaded))
    mover = "s5cmd" if s5cmd.find() else "boto3"
    return f"by {mover}, at {up:.0f} and {down:.0f} MB/s", warning
