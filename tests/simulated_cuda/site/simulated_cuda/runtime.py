"""`torch.cuda`: the devices, their properties and their memory."""

import contextlib
import functools
from types import SimpleNamespace

import torch

from simulated_cuda import machine, memory, streams
from simulated_cuda.memory import gpu_of, resolve


def _set_device(device):
    gpu_of(device := resolve(device))
    memory.thread.current_device = device.index


@contextlib.contextmanager
def _using_device(device):
    before = memory.thread.current_device
    if device != -1:
        _set_device(device)
    try:
        yield
    finally:
        memory.thread.current_device = before


def _properties(device=None):
    major, minor = machine.CAPABILITY
    return SimpleNamespace(
        name=machine.NAME,
        uuid=gpu_of(resolve(device)).uuid,
        total_memory=machine.MEMORY,
        major=major,
        minor=minor,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _allocated(device=None):
    return machine.own_usage()[gpu_of(resolve(device)).index]


def _peak(device=None):
    return memory.peaks[gpu_of(resolve(device)).index]


def _reset_peak(device=None):
    memory.peaks[gpu_of(resolve(device)).index] = _allocated(device)


def _free_and_total(device=None):
    return machine.MEMORY - machine.memory_used(gpu_of(resolve(device))), machine.MEMORY


def _is_bf16_supported(including_emulation=True):
    return including_emulation or machine.CAPABILITY >= (8, 0)


def _nothing(*_, **__):
    return None


def _autocast_on_the_cpu():
    """C++ sees CPU tensors, so it is the CPU's autocast that has to be turned on."""
    initialize = torch.autocast.__init__

    @functools.wraps(initialize)
    def simulated(self, device_type, *args, **options):
        initialize(self, "cpu" if device_type == "cuda" else device_type, *args, **options)

    torch.autocast.__init__ = simulated


def _watch_allocator_settings():
    configure = torch._C._accelerator_setAllocatorSettings

    def simulated(settings):
        configure(settings)  # torch's own parser refuses what is malformed.
        memory.Allocator.configure(settings)

    torch._C._accelerator_setAllocatorSettings = simulated


def install():
    vars(torch.cuda).update(
        is_available=lambda: bool(machine.visible_gpus()),
        device_count=lambda: len(machine.visible_gpus()),
        init=_nothing,
        current_device=lambda: memory.thread.current_device,
        set_device=_set_device,
        device=_using_device,
        get_device_properties=_properties,
        get_device_name=lambda device=None: _properties(device).name,
        get_device_capability=lambda device=None: machine.CAPABILITY,
        is_bf16_supported=_is_bf16_supported,
        mem_get_info=_free_and_total,
        memory_allocated=_allocated,
        memory_reserved=_allocated,
        max_memory_allocated=_peak,
        max_memory_reserved=_peak,
        reset_peak_memory_stats=_reset_peak,
        empty_cache=_nothing,
        # Random numbers come from the CPU's generator.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        Stream=streams.Stream,
        Event=streams.Event,
        current_stream=streams.Stream,
        default_stream=streams.Stream,
        stream=contextlib.nullcontext,
        synchronize=lambda device=None: streams.wait_for_gpu("synchronize", whole_device=True),
        set_sync_debug_mode=streams.set_sync_debug_mode,
        get_sync_debug_mode=lambda: streams.Process.sync_debug_mode,
        CUDAGraph=streams.CUDAGraph,
        graph=streams.graph,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=lambda: streams.own_capture() is not None,
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    _autocast_on_the_cpu()
    _watch_allocator_settings()
