"""Sees each of torch's operations: checks it by CUDA's rules, runs it, and places its results."""

import functools
import sys
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from simulated_cuda import machine, memory, nccl
from simulated_cuda.kernels import KERNELS
from simulated_cuda.memory import CPU, UNKNOWN, is_gpu, location
from simulated_cuda.streams import own_capture, wait_for_gpu

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These return a value, or a tensor whose size depends on values.
_WAITING = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount",
    "_unique", "_unique2", "unique_dim", "unique_consecutive",
}  # fmt: skip
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ANY_DEVICES = {"set_", "is_same_size", "_has_compatible_shallow_copy_type"}


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _check_copy(target, source, non_blocking=False):
    if CPU in (location(target), location(source)) and target.numel():
        check_transfer(source if location(source) == CPU else target, non_blocking)


def check_transfer(host_tensor, non_blocking):
    """A copy between the host and a GPU."""
    if not non_blocking:
        wait_for_gpu("a copy between the host and a GPU")
    elif (graph := own_capture()) and not host_tensor.is_pinned():
        graph.invalidate("a copy of host memory that is not pinned")


def _check_indexing(op, tensor, indices, values=None, *_):
    indices = [index for index in indices if index is not None]
    if not is_gpu(location(tensor)):
        _check_one_device(op, [tensor, *indices])
        return
    by_mask = any(index.dtype == torch.bool for index in indices)
    host_value = values is not None and location(values) == CPU
    if host_value and values.ndim:
        _check_one_device(op, [tensor, values])
    if by_mask and host_value and len(indices) == 1 and is_gpu(location(indices[0])):
        return  # torch turns `tensor[mask] = number` into masked_fill_.
    if by_mask or host_value or any(location(index) == CPU for index in indices):
        wait_for_gpu("indexing with a mask or with host tensors")


def _check_one_device(op, tensors):
    """A host tensor without dimensions counts as a number, unless it is the one being written."""
    written = tensors[0] if op._schema.is_mutable else None
    devices = {location(t) for t in tensors if t.ndim or t is written or location(t) != CPU}
    if len(devices - {UNKNOWN}) > 1:
        found = ", ".join(sorted(str(device) for device in devices - {UNKNOWN}))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}")


def _check(op, args, kwargs, inputs):
    """The rules for an operation that has a GPU tensor among its inputs."""
    name = op.overloadpacket.__name__
    if name == machine.BROKEN_KERNEL:
        raise torch.AcceleratorError("CUDA error: no kernel image is available for the device")
    if name == "copy_":
        _check_copy(*args, **kwargs)
    elif name in _INDEXING:
        _check_indexing(op, *args)
    elif name not in _ANY_DEVICES:
        _check_one_device(op, inputs)
    if name in _WAITING or (op is aten.repeat_interleave.Tensor and not kwargs.get("output_size")):
        wait_for_gpu(name)


@functools.cache
def _is_composite(op):
    return op.namespace == "aten" and op.has_kernel_for_dispatch_key(_COMPOSITE)


def _run(kernel, args, kwargs):
    memory.thread.in_kernel = True
    try:
        return kernel(*args, **kwargs)
    finally:
        memory.thread.in_kernel = False


class Cuda(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_composite(op):
            # In inference mode these arrive whole, and would hide what they are made of.
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        inputs = list(tensors_in((*args, *kwargs.values())))
        if op.namespace == "c10d":
            nccl.check_collective(op, args, inputs)
            return _run(op, args, kwargs)
        locations = [location(tensor) for tensor in inputs]
        gpu = next(filter(is_gpu, locations), None)
        if gpu:
            _check(op, args, kwargs, inputs)
        kernel = KERNELS.get(op, op) if gpu else op
        result = _run(kernel, args, kwargs)

        device = memory.thread.target or gpu or (CPU if CPU in locations else UNKNOWN)
        storages = {id(storage): storage for storage in (t.untyped_storage() for t in inputs)}
        outputs = [
            leaf if _is_new(leaf, storages) else None
            for leaf in ([result] if isinstance(result, torch.Tensor) else tree_leaves(result))
        ]
        new = [tensor for tensor in outputs if tensor is not None]
        for tensor in new:
            memory.place(tensor.untyped_storage(), device)
        if op._schema.is_mutable and inputs:
            if gpu and locations[0] is UNKNOWN:
                memory.place(inputs[0].untyped_storage(), gpu)
            for storage in storages.values():
                memory.notice_resize(storage)
        if (graph := own_capture()) and device != CPU and (new or op._schema.is_mutable):
            graph.record(kernel, args, kwargs, inputs, outputs)
        return result


def _is_new(leaf, input_storages):
    return (
        isinstance(leaf, torch.Tensor)
        and leaf.layout == torch.strided
        and not leaf.is_meta
        and id(leaf.untyped_storage()) not in input_storages
    )


_watched = threading.local()


def watch_this_thread():
    """torch keeps a dispatch mode for each thread."""
    if not hasattr(_watched, "mode"):
        _watched.mode = Cuda().__enter__()


def install():
    def at_thread_start(*_):
        sys.setprofile(None)
        watch_this_thread()

    threading.setprofile(at_thread_start)
    watch_this_thread()
