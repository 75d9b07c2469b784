"""Decode steps captured as CUDA graphs, which spare the launch of some thousand small kernels.

A capture concerns the whole process. Only one may be under way, a device-wide wait on any thread
invalidates it, and the sync debug mode that precedes it makes every thread's waits raise. So all
engines of a process share one thread, and any other holds `capture_lock` while it uses the GPU.
"""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from quartet_rollout.torch_engine.cache import DecodeShape

log = logging.getLogger(__name__)

DecodeStep = Callable[[Tensor, DecodeShape], Tensor]
_Capture = tuple[torch.cuda.CUDAGraph, Tensor, Tensor]  # It has the graph, inputs and output.

capture_lock = threading.Lock()

# The sync debug mode raises a plain RuntimeError, so only its message tells it from a failure.
_SYNC_MESSAGE = "called a synchronizing CUDA operation"


@contextlib.contextmanager
def _exclusive_gpu() -> Iterator[None]:
    """Keeps other threads off the GPU, and the garbage collector from freeing earlier graphs."""
    with capture_lock:
        gc.disable()
        try:
            yield
        finally:
            gc.enable()


class CapturedSteps:
    """Runs `step` through one graph per shape.

    A step runs as a warm-up before it is captured. `for_warm_up` returns a copy of the inputs with
    which the warm-up changes nothing that the real step then reads.
    """

    def __init__(
        self, step: DecodeStep, for_warm_up: Callable[[Tensor], Tensor] = torch.clone
    ) -> None:
        self._step, self._for_warm_up = step, for_warm_up
        self._capturable: bool | None = None
        self._graphs: dict[tuple[int, DecodeShape], _Capture] = {}

    def clear(self) -> None:
        """Drops all graphs. They hold addresses, so call this when the cache is reallocated."""
        self._graphs.clear()

    def __call__(self, inputs: Tensor, shape: DecodeShape) -> Tensor:
        if self._capturable is None:
            self._capturable = self._never_syncs(self._for_warm_up(inputs), shape)
        if not self._capturable:
            return self._step(inputs, shape)
        key = (inputs.shape[1], shape)
        if key not in self._graphs:
            self._graphs[key] = self._capture(self._for_warm_up(inputs), shape)
        graph, fixed_inputs, output = self._graphs[key]
        fixed_inputs.copy_(inputs)
        graph.replay()
        return output.clone()

    def _never_syncs(self, inputs: Tensor, shape: DecodeShape) -> bool:
        """Returns whether the step runs without waiting for the GPU. Other errors are raised."""
        # A first run may wait while libraries set themselves up.
        self._step(inputs, shape)
        with _exclusive_gpu():
            torch.cuda.set_sync_debug_mode("error")
            try:
                self._step(inputs, shape)
            except RuntimeError as error:
                if _SYNC_MESSAGE not in str(error):
                    raise
                log.info("decoding without CUDA graphs: the model reads values back from the GPU")
                return False
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return True

    def _capture(self, inputs: Tensor, shape: DecodeShape) -> _Capture:
        # Libraries set up their plans and workspaces on first use, which a capture cannot hold.
        self._step(inputs, shape)
        # Only one graph runs at a time and its output is copied at once, so all share their memory.
        pool = next((graph.pool() for graph, _, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events at any time, which the default mode would forbid.
        with (
            _exclusive_gpu(),
            torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"),
        ):
            output = self._step(inputs, shape)
        return graph, inputs, output
