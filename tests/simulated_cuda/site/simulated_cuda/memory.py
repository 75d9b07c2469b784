"""Where a tensor is. Its values always lie in host memory, and its storage carries the device.

Marking the storage keeps views, `.data = ...` and gloo working as they are.
"""

import collections
import os
import re
import threading

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

from simulated_cuda import machine

CPU = torch.device("cpu")
# C++ code, such as a backward formula, makes tensors on the device that it sees, which is the CPU.
# Such a tensor goes with any other, and takes the device of the first GPU tensor written into it.
UNKNOWN = None

real_device = torch._C.TensorBase.device.__get__
peaks = collections.Counter()  # the most bytes that this process has held, by the GPU's index


class _Thread(threading.local):
    current_device = 0  # As in CUDA, each thread starts on the first GPU.
    target = UNKNOWN  # where the tensors that the current call makes are to go
    in_kernel = False  # A kernel sees the CPU tensors that it really has.


thread = _Thread()


class Allocator:
    """The one setting of torch's allocator that changes what a program may do."""

    expandable_segments = False

    @classmethod
    def configure(cls, settings):
        for value in re.findall(r"expandable_segments\s*:\s*(\w+)", settings):
            cls.expandable_segments = value == "True"


Allocator.configure(
    os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
)


class Allocation:
    """A block of a GPU's memory. It is freed with the storage that holds it."""

    __slots__ = ("_gpu", "_usage", "expandable", "size")

    def __init__(self, device, size):
        self._gpu, self._usage, self.size = gpu_of(device).index, machine.own_usage(), 0
        self.expandable = Allocator.expandable_segments
        if self._usage[self._gpu] + size > machine.MEMORY:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.size = size
        self._usage[self._gpu] += size
        peaks[self._gpu] = max(peaks[self._gpu], self._usage[self._gpu])

    def __del__(self):
        self._usage[self._gpu] -= self.size


_visible = []


def gpu_of(device):
    """CUDA reads CUDA_VISIBLE_DEVICES once, when it is first used."""
    if not _visible:
        _visible.extend(machine.visible_gpus())
    if not 0 <= device.index < len(_visible):
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return _visible[device.index]


def resolve(device):
    """Any way to name a device, as a torch.device with its index. None is the current GPU."""
    if device is None or isinstance(device, int):
        return torch.device("cuda", thread.current_device if device is None else device)
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", thread.current_device)
    return CPU if device.type == "cpu" else device


def place(storage, device):
    storage.simulated_device = device
    storage.allocation = Allocation(device, storage.nbytes()) if is_gpu(device) else None


def notice_resize(storage):
    """A storage that has changed its size lies at another address."""
    allocation = getattr(storage, "allocation", None)
    if allocation is not None and allocation.size != storage.nbytes():
        storage.allocation = allocation = None
        place(storage, storage.simulated_device)


def location(tensor):
    """The tensor's device, or UNKNOWN."""
    while is_functorch_wrapped_tensor(tensor):  # as within `vmap`
        tensor = get_unwrapped(tensor)
    if tensor.layout != torch.strided:
        return real_device(tensor)
    return getattr(tensor.untyped_storage(), "simulated_device", real_device(tensor))


def is_gpu(device):
    return device is not UNKNOWN and device.type == "cuda"
