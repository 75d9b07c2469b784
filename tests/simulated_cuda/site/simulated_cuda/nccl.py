"""NCCL's rules, on top of gloo: GPU tensors only, and a GPU of its own for each rank."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from simulated_cuda import memory
from simulated_cuda.streams import running_kernel

_group_names = set()  # of the process groups that were asked for as NCCL's
_aborted = []  # gloo cannot break a collective off, and would wait for it on being collected


def _check_tensors(tensors):
    for tensor in tensors:
        if memory.location(tensor) == memory.CPU:
            raise RuntimeError("No backend type associated with device type cpu")
        with running_kernel():
            dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
        if not dense:
            raise ValueError("Tensors must be non-overlapping and dense")


def _claim_gpu(store, rank, size, device):
    """NCCL tells hosts apart by NCCL_HOSTID, where that is set."""
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    store.set(f"simulated-gpu/{rank}", f"{host}/{memory.gpu_of(device).uuid}")
    if len({store.get(f"simulated-gpu/{member}") for member in range(size)}) < size:
        raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")


def check_collective(op, args, tensors):
    group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
    if group.group_name in _group_names and op.overloadpacket.__name__ != "barrier":
        _check_tensors(tensors)


class ProcessGroupNCCL:
    """A group that is made directly. Like NCCL's, it connects on first use."""

    class Options:
        _timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self._timeout = store, rank, size, options._timeout
        self._gloo = None

    def broadcast(self, tensors, options):
        _check_tensors(tensors)
        if self._gloo is None:
            _claim_gpu(self._store, self._rank, self._size, tensors[0].device)
            self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, self._timeout)
        with running_kernel():
            return self._gloo.broadcast(tensors, options)

    def abort(self):
        _aborted.append(self._gloo)


def install():
    init_process_group, new_group = dist.init_process_group, dist.new_group
    get_backend = dist.get_backend

    def simulated_init(backend=None, *args, device_id=None, **options):
        init_process_group("gloo", *args, **options)
        _group_names.clear()
        if backend == "nccl":
            _group_names.add(dist.group.WORLD.group_name)
            store = dist.distributed_c10d._get_default_store()
            _claim_gpu(store, dist.get_rank(), dist.get_world_size(), memory.resolve(device_id))

    def simulated_new_group(*args, backend=None, **options):
        group = new_group(*args, **options)
        if (backend or simulated_backend()) == "nccl" and isinstance(group, dist.ProcessGroup):
            _group_names.add(group.group_name)
        return group

    def simulated_backend(group=None):
        is_nccl = (group or dist.group.WORLD).group_name in _group_names
        return "nccl" if is_nccl else get_backend(group)

    torch.cuda.nccl.version = lambda: (2, 28, 0)
    vars(dist).update(
        init_process_group=simulated_init,
        new_group=simulated_new_group,
        get_backend=simulated_backend,
        is_nccl_available=lambda: True,
        ProcessGroupNCCL=ProcessGroupNCCL,
    )
