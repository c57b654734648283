"""NCCL's groups on gloo. Each group remembers the back end that was asked for, and takes only its tensors."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from .state import ANYWHERE, CPU, Fault, place_of

_backends = {}
_connected = set()
memory_is_full = False
"""From the first pass on, NCCL may find no room for the buffers of a group or link that it has not used yet."""


def check(name, args, tensors):
    group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
    backend = _backends[group.group_name]
    for tensor in tensors:
        if (place := place_of(tensor)) is not ANYWHERE and (place == CPU) != (backend == "gloo"):
            raise Fault(f"{name} of a tensor on {place} over {backend}")
        if not tensor.is_contiguous():
            raise Fault(f"{name} of a tensor that is not contiguous")
    # Each direction of a link has buffers of its own, and so has each collective's algorithm.
    is_link = name in ("send", "recv_")
    use = group.group_name, name, args[2] if is_link else None
    if backend != "nccl" or use in _connected:
        return
    if memory_is_full:
        raise Fault(f"NCCL connects when memory is full: {name} among {dist.get_process_group_ranks(group)}")
    if is_link and not any(other[0] == group.group_name for other in _connected):
        raise Fault("A group's first use must include all of its ranks")
    _connected.add(use)


def install():
    init, new_group = dist.init_process_group, dist.new_group

    def init_on_gloo(backend, **options):
        init("gloo", **options)
        _backends[dist.group.WORLD.group_name] = backend

    def new_group_on_gloo(ranks=None, *, backend=None, **options):
        group = new_group(ranks, backend="gloo", **options)
        if isinstance(group, dist.ProcessGroup):
            _backends[group.group_name] = backend or dist.get_backend()
        return group

    def wait_unseen(work, *arguments, wait=dist.Work.wait):
        """gloo copies a result out of its own buffer only now. NCCL has no such copy."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return wait(work, *arguments)

    dist.Work.wait = wait_unseen
    dist.init_process_group, dist.new_group = init_on_gloo, new_group_on_gloo
    dist.get_backend = lambda group=None: _backends[(group or dist.group.WORLD).group_name]
