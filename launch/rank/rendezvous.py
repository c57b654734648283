"""Meeting the other ranks: first at the hub, then in torch's and DeepSpeed's process groups."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from pipetune.general_util.distributed import COLLECTIVE_TIMEOUT, World
from pipetune.general_util.errors import PipetuneError, UserError
from pipetune.general_util.hardware.devices import CPU_ADVICE, take_gpu, usable_gpus
from pipetune.general_util.remote.once import share_through
from pipetune.launch.control.rank_env import LISTENER_VARIABLE, RankEnv

from . import coordinator as hub
from .threads import share_cores
from .watchdog import Watchdog


def rendezvous(place: RankEnv, watcher: Watchdog, stall_seconds: float) -> tuple[dist.Store, list[str]]:
    """From here on, one rank's failure reaches all. Returns the job's store, and each rank's host."""
    try:
        store = _open_store(place)
        if place.rank == 0:
            own = hub.Coordinator(place, stall_seconds)
            store.set("hub", f"{own.port} {own.token}")
        port, token = store.get("hub").decode().split()
        address = "127.0.0.1" if place.one_host else place.master_address
        connection = socket.create_connection((address, int(port)), hub.JOIN_SECONDS)
    except (dist.DistError, OSError) as error:
        if "EADDRINUSE" in str(error):
            raise UserError(
                f"Port {place.master_port} on {place.host} is in use. Give another --master_port."
            ) from error
        raise PipetuneError(
            f"rank {place.rank} on {place.host} cannot join rank 0 at {place.master_address}:{place.master_port}. "
            f"Check that it runs, and that all TCP ports are open between the hosts. ({str(error).splitlines()[0]})"
        ) from error
    welcome = watcher.join(connection, token)
    own_address = connection.getsockname()[0]
    if ipaddress.ip_address(own_address).is_loopback:
        own_address = welcome["address"] or own_address
    # Left alone, gloo offers what the host's name resolves to, which is often 127.0.1.1.
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    return store, welcome["hosts"]


def _open_store(place: RankEnv) -> dist.Store:
    if place.size == 1:
        return dist.HashStore()
    listener = os.environ.pop(LISTENER_VARIABLE, None)
    store = dist.TCPStore(
        place.master_address,
        place.master_port,
        is_master=place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=timedelta(seconds=hub.JOIN_SECONDS),
        wait_for_workers=False,  # the hub waits instead, and can say who is missing
        master_listen_fd=int(listener) if listener else None,
    )
    # torchrun's store outlives a restart.
    return dist.PrefixStore(f"pipetune-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def init_distributed(
    place: RankEnv, watcher: Watchdog, store: dist.Store, hosts: list[str], device_setting: str = "auto"
) -> World:
    device = _take_device(place, device_setting)
    share_cores(place.local_size)
    os.environ.update(
        RANK=str(place.rank),
        WORLD_SIZE=str(place.size),
        LOCAL_RANK=str(place.local_rank),
        LOCAL_SIZE=str(place.local_size),
    )
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    # DeepSpeed makes its groups with torch's default time-outs, which a long load or save would exceed.
    vars(dist.distributed_c10d).update(
        default_pg_timeout=COLLECTIVE_TIMEOUT, default_pg_nccl_timeout=COLLECTIVE_TIMEOUT
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    store.set_timeout(COLLECTIVE_TIMEOUT)
    share_through(store)
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=COLLECTIVE_TIMEOUT)
    # Shown no usable op, DeepSpeed neither tries out compilers nor spends a minute building its shared-memory one.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=COLLECTIVE_TIMEOUT)
    del deepspeed.ops.__compatible_ops__  # it is worked out when it is next asked for
    return World(place.local_rank, device, hosts, watcher.vitals)


def _take_device(place: RankEnv, setting: str) -> torch.device:
    count = usable_gpus(setting, place.host)
    if not count:
        return torch.device("cpu")
    if place.local_size > count:
        raise UserError(
            f"{place.local_size} ranks were started on {place.host}, which shows {count} GPU{'s' * (count > 1)}. "
            f"Start one rank for each GPU. {CPU_ADVICE}"
        )
    return take_gpu(place.local_rank, place.host)
