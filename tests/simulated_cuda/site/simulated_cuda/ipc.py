"""CUDA IPC, as it works in an unprivileged container. The memory is shared through a file."""

import json
import os

import torch
from torch import UntypedStorage

from simulated_cuda import memory
from simulated_cuda.streams import running_kernel


def _share(storage):
    """Returns the eight fields that torch does, of which the second is the handle."""
    device = storage.device
    if not memory.is_gpu(device):
        raise RuntimeError("_share_cuda_: only available on CUDA")
    with running_kernel():
        descriptor, size = storage._share_fd_cpu_()
    handle = {
        "path": f"/proc/{os.getpid()}/fd/{descriptor}",
        "process": os.getpid(),
        "gpu": memory.gpu_of(device).uuid,
        "expandable": storage.allocation.expandable,
    }
    return device.index, json.dumps(handle).encode(), size, 0, b"counter", 0, b"event", True


def _open(index, handle, size, offset, counter, counter_offset, event, event_needs_sync):
    handle, device = json.loads(handle), torch.device("cuda", index)
    if handle["expandable"]:
        # An expandable segment is passed as a file descriptor, which needs CAP_SYS_PTRACE.
        raise RuntimeError("pidfd_getfd: Operation not permitted")
    if handle["process"] == os.getpid():
        raise torch.AcceleratorError("CUDA error: invalid device context")
    if handle["gpu"] != memory.gpu_of(device).uuid:
        raise torch.AcceleratorError("CUDA error: peer access is not supported between devices")
    with open(handle["path"], "r+b") as file, running_kernel():  # noqa: PTH123
        storage = UntypedStorage._new_shared_fd_cpu(file.fileno(), size)
    storage.simulated_device = device  # It has no allocation, since the sender holds the memory.
    return storage


def install():
    UntypedStorage._share_cuda_ = _share
    UntypedStorage._new_shared_cuda = staticmethod(_open)
