"""The environment of a service's process. The user's own settings win."""

import ctypes
import os
import sys
from collections.abc import Mapping

from quartet.files import cache_folder
from quartet.gpus import CLAIMS_VARIABLE

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Gives this process the allocator settings that services get from their environment."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def service_command(role: str) -> list[str]:
    # -P keeps the working folder off the import path.
    return [sys.executable, "-P", "-m", f"quartet_{role}"]


def service_environment(defaults: Mapping[str, str] = {}) -> dict[str, str]:
    return {
        # Both ends of an NCCL group must allocate alike or it hangs, and only one runs vLLM.
        "NCCL_CUMEM_ENABLE": "0",
        # Otherwise an error in the weight-sync group, which can be rebuilt, would end the process.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        # cuDNN's attention builds a plan for each new shape, and shapes here rarely repeat.
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        # vLLM's Triton kernels would otherwise round float32 to TF32.
        "TRITON_F32_DEFAULT": "ieee",
        # torch would keep compiled code in /tmp, where another user could put some first.
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "inductor"),
        # A trainer compiles a few small kernels, for which each rank would start 32 processes.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # GPUs are numbered as nvidia-smi numbers them.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        # glibc would map and unmap each large tensor, at a page fault for every 4 KiB.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
        "MALLOC_ARENA_MAX": "1",
        # oneDNN and torch would each keep the kernels of 1,024 shapes, at over 0.5 MB apiece.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
        "LRU_CACHE_CAPACITY": "64",
        # A waiting OpenMP thread would spin for milliseconds on a core that another service needs.
        "GOMP_SPINCOUNT": "10000",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
        **defaults,
        **os.environ,
    }


def launched_environment(name: str, defaults: Mapping[str, str] = {}) -> dict[str, str]:
    """Returns a service's environment, without the variables that describe this process."""
    environment = service_environment(defaults)
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", CLAIMS_VARIABLE):
        environment.pop(variable, None)
    if environment.get("OTEL_SERVICE_NAME"):
        environment["OTEL_SERVICE_NAME"] += f"-{name.partition('-')[0]}"
    return environment
