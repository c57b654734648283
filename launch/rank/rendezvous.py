"""The ranks' rendezvous: first at the coordinator, then in torch's and DeepSpeed's process groups."""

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
from pipetune.general_util.imports import importing
from pipetune.general_util.remote.once import share_through
from pipetune.launch.control.rank_env import LISTENER_VARIABLE, RankEnv

from . import coordinator
from .threads import share_cores
from .watchdog import Watchdog


def rendezvous(env: RankEnv, watchdog: Watchdog, stall_seconds: float) -> tuple[dist.Store, list[str]]:
    """Joins the coordinator, after which one rank's failure reaches all. Returns the store, and each rank's host."""
    try:
        store = open_store(env)
        if env.rank == 0:
            own = coordinator.Coordinator(env, stall_seconds)
            store.set("coordinator", f"{own.port} {own.token}")
        port, token = store.get("coordinator").decode().split()
        address = "127.0.0.1" if env.one_host else env.master_address
        connection = socket.create_connection((address, int(port)), coordinator.JOIN_SECONDS)
    except (dist.DistError, OSError) as error:
        if "EADDRINUSE" in str(error):
            raise UserError(f"Port {env.master_port} on {env.host} is in use. Give another --master_port.") from error
        raise PipetuneError(
            f"rank {env.rank} on {env.host} cannot join rank 0 at {env.master_address}:{env.master_port}. "
            f"Check that it runs, and that all TCP ports are open between the hosts. ({str(error).splitlines()[0]})"
        ) from error
    welcome = watchdog.join(connection, token)
    own_address = connection.getsockname()[0]
    if ipaddress.ip_address(own_address).is_loopback:
        own_address = welcome["address"] or own_address
    # Left alone, gloo offers what the host's name resolves to, which is often 127.0.1.1.
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    return store, welcome["hosts"]


def open_store(env: RankEnv) -> dist.Store:
    if env.size == 1:
        return dist.HashStore()
    listener = os.environ.pop(LISTENER_VARIABLE, None)
    store = dist.TCPStore(
        env.master_address,
        env.master_port,
        is_master=env.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=timedelta(seconds=coordinator.JOIN_SECONDS),
        wait_for_workers=False,  # The coordinator waits instead, and can say who is missing.
        master_listen_fd=int(listener) if listener else None,
    )
    # torchrun's store outlives a restart, so each attempt has its own keys.
    return dist.PrefixStore(f"pipetune-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def init_distributed(
    env: RankEnv, watchdog: Watchdog, store: dist.Store, hosts: list[str], device_setting: str = "auto"
) -> World:
    """Takes this rank's device, and sets up torch's and DeepSpeed's default process groups. Collective."""
    device = _take_device(env, device_setting)
    share_cores(env.local_size)
    os.environ.update(
        RANK=str(env.rank),
        WORLD_SIZE=str(env.size),
        LOCAL_RANK=str(env.local_rank),
        LOCAL_SIZE=str(env.local_size),
    )
    os.environ["DS_ACCELERATOR"] = device.type
    with importing():
        import deepspeed

    # DeepSpeed makes its groups with torch's default time-outs, which a long load or save would exceed.
    vars(dist.distributed_c10d).update(
        default_pg_timeout=COLLECTIVE_TIMEOUT, default_pg_nccl_timeout=COLLECTIVE_TIMEOUT
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    store.set_timeout(COLLECTIVE_TIMEOUT)
    share_through(store)
    dist.init_process_group(backend, store=store, rank=env.rank, world_size=env.size, timeout=COLLECTIVE_TIMEOUT)
    # Shown no usable op, DeepSpeed neither tries out compilers nor spends a minute building its shared-memory one.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=COLLECTIVE_TIMEOUT)
    del deepspeed.ops.__compatible_ops__  # DeepSpeed works it out again when it needs it.
    return World(env.local_rank, device, hosts, watchdog.vitals)


def _take_device(env: RankEnv, setting: str) -> torch.device:
    count = usable_gpus(setting, env.host)
    if not count:
        return torch.device("cpu")
    if env.local_size > count:
        raise UserError(
            f"{env.local_size} ranks were started on {env.host}, which shows {count} {'GPUs' if count > 1 else 'GPU'}. "
            f"Start one rank for each GPU. {CPU_ADVICE}"
        )
    return take_gpu(env.local_rank, env.host)
