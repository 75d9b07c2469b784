"""NVML's answers about the simulated GPUs. A handle is the GPU's index plus one."""

from types import SimpleNamespace

import pynvml

from simulated_cuda import machine


def _gpu(handle):
    return machine.GPUS[handle - 1]


def _handle_by_index(index):
    if not 0 <= index < len(machine.GPUS):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    return index + 1


def _handle_by_uuid(uuid):
    uuid = uuid.decode() if isinstance(uuid, bytes) else uuid
    for gpu in machine.GPUS:
        if uuid == f"GPU-{gpu.uuid}":
            return gpu.index + 1
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)


def _memory(handle):
    used = machine.memory_used(_gpu(handle))
    return SimpleNamespace(total=machine.MEMORY, used=used, free=machine.MEMORY - used)


def _processes(handle):
    usage = machine.usage_by_process(_gpu(handle))
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in usage.items() if used]


def install():
    """Any other query fails, as it does without a driver."""
    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.0",
        nvmlDeviceGetCount=lambda: len(machine.GPUS),
        nvmlDeviceGetHandleByIndex=_handle_by_index,
        nvmlDeviceGetHandleByUUID=_handle_by_uuid,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{_gpu(handle).uuid}",
        nvmlDeviceGetName=lambda handle: machine.NAME,
        nvmlDeviceGetCudaComputeCapability=lambda handle: machine.CAPABILITY,
        nvmlDeviceGetMemoryInfo=_memory,
        nvmlDeviceGetComputeRunningProcesses=_processes,
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=0, memory=0),
        nvmlDeviceGetPowerUsage=lambda handle: 70_000,
    )
