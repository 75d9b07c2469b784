"""Waiting for the GPU, and CUDA graphs. Kernels run at once, so streams and events do nothing."""

import contextlib
import threading
import time
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_cuda import memory


class Process:
    """As in torch, these hold for all threads."""

    sync_debug_mode = 0
    captures = {}  # noqa: RUF012  (the graph that each thread is capturing)


_SYNC_DEBUG_MODES = ("default", "warn", "error")


def set_sync_debug_mode(mode):
    Process.sync_debug_mode = mode if isinstance(mode, int) else _SYNC_DEBUG_MODES.index(mode)


def own_capture():
    return Process.captures.get(threading.get_ident())


def wait_for_gpu(reason, whole_device=False):
    """Called wherever the host would wait. It raises if torch or CUDA would not allow that now."""
    if Process.sync_debug_mode == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")
    if Process.sync_debug_mode == 1:
        warnings.warn(f"called a synchronizing CUDA operation ({reason})", stacklevel=2)
    for graph in list(Process.captures.values()):
        if graph is own_capture() or whole_device or graph.error_mode == "global":
            graph.invalidate(reason)


class Event:
    def __init__(self, *_, **__):
        self._time = 0

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        if graph := own_capture():
            graph.invalidate("waiting for an event")

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000


class Stream(contextlib.nullcontext):
    cuda_stream = 0

    def __init__(self, device=None, *_, **__):
        super().__init__(self)
        self.device = memory.resolve(device)

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event

    def query(self):
        return True

    def synchronize(self):
        wait_for_gpu("waiting for a stream")


class CUDAGraph:
    """Replays the captured kernels on the captured tensors, without the Python that called them."""

    def __init__(self, keep_graph=False):
        self._kernels = []
        self._addresses = []
        self._invalid = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if Process.captures:
            raise RuntimeError("only one CUDA graph capture may be under way in a process")
        self.error_mode = capture_error_mode
        Process.captures[threading.get_ident()] = self

    def record(self, kernel, args, kwargs, inputs, outputs):
        """`outputs` are the tensors that the kernel allocated."""
        # A number on the host is passed by value, so later changes to it do not reach the graph.
        args, kwargs = tree_map_only(torch.Tensor, _by_value, (args, kwargs))
        self._kernels.append((kernel, args, kwargs, outputs))
        for storage in (tensor.untyped_storage() for tensor in inputs):
            self._addresses.append((storage, storage.data_ptr()))

    def invalidate(self, reason):
        self._invalid = True
        raise torch.AcceleratorError(
            f"CUDA error: operation not permitted when stream is capturing ({reason})"
        )

    def capture_end(self):
        del Process.captures[threading.get_ident()]
        if self._invalid:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        # A real capture runs nothing, so its outputs hold no results before the first replay.
        with running_kernel(), torch.inference_mode():
            for *_, outputs in self._kernels:
                for tensor in outputs:
                    if tensor is not None and tensor.is_floating_point():
                        tensor.fill_(torch.nan)

    def replay(self):
        if any(storage.data_ptr() != address for storage, address in self._addresses):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        with running_kernel(), torch.inference_mode():
            for kernel, args, kwargs, outputs in self._kernels:
                results = tree_leaves(kernel(*args, **kwargs))
                for fixed, fresh in zip(outputs, results, strict=True):
                    if fixed is not None:
                        fixed.copy_(fresh)

    def pool(self):
        return (0, 1)

    def reset(self):
        self.__init__()


def _by_value(tensor):
    # An alias keeps the address and the shape, whatever the caller does to its own tensor.
    return tensor.clone() if memory.location(tensor) == memory.CPU else tensor.detach()


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    wait_for_gpu("the start of a capture", whole_device=True)
    cuda_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.capture_end()


@contextlib.contextmanager
def running_kernel():
    """Inside, tensors are the CPU tensors that they really are, and no rule applies."""
    before, memory.thread.in_kernel = memory.thread.in_kernel, True
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        memory.thread.in_kernel = before
