"""This machine's GPUs, through NVML. Nothing here needs torch or starts CUDA."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pynvml

from quartet.errors import InputError
from quartet.v1 import info_pb2

CLAIMS_VARIABLE = "QUARTET_GPU_CLAIMS"


@functools.cache
def driver_version() -> str:
    """Returns the NVIDIA driver's version, or "" if there is no driver."""
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return ""


def visible_gpus() -> list[str]:
    """Returns the CUDA_VISIBLE_DEVICES entry of each GPU that this process may use."""
    if not driver_version():
        return []
    count = pynvml.nvmlDeviceGetCount()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    names = [name.strip() for name in chosen.split(",")]
    return [
        n for n in names if n.startswith(("GPU-", "MIG-")) or (n.isdecimal() and int(n) < count)
    ]


def read_gpus(names: Sequence[str]) -> list[info_pb2.Gpu]:
    return [_read(name) for name in names]


def _read(name: str) -> info_pb2.Gpu:
    gpu = info_pb2.Gpu(uuid=name)
    handle: Any
    try:
        if name.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        gpu.uuid, gpu.name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError:
        return gpu
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        gpu.memory_used, gpu.memory_total = memory.used, memory.total
    with contextlib.suppress(pynvml.NVMLError):
        gpu.utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    with contextlib.suppress(pynvml.NVMLError):
        gpu.power = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
    with contextlib.suppress(pynvml.NVMLError):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        gpu.compute_capability = 10 * major + minor
    return gpu


def _is_held(path: Path) -> bool:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def claim_gpus(folder: Path, role: str, count: int) -> list[str]:
    """Claims the least claimed visible GPUs, but never one that a service of this role holds.

    A claim is a lock on a file in `folder`, so it ends with its process, however that dies.
    """
    names = visible_gpus()
    gpus = dict(zip(names, read_gpus(names), strict=True))
    folder.mkdir(exist_ok=True)
    with (folder / "choosing").open("a") as mutex:
        fcntl.flock(mutex, fcntl.LOCK_EX)
        holders = {
            name: {path.suffix[1:] for path in folder.glob(f"{gpu.uuid}.*") if _is_held(path)}
            for name, gpu in gpus.items()
        }
        open_to_role = [name for name in names if role not in holders[name]]
        if len(open_to_role) < count:
            raise InputError(
                f"this {role} service needs {count} of the {len(names)} visible GPUs, but only "
                f"{len(open_to_role)} have no {role} service yet"
            )
        # A trainer needs its GPU's memory most, and what other jobs use breaks ties.
        open_to_role.sort(
            key=lambda n: (len(holders[n]), "trainer" in holders[n], gpus[n].memory_used >> 30)
        )
        for name in open_to_role[:count]:
            claim = os.open(folder / f"{gpus[name].uuid}.{role}", os.O_CREAT | os.O_WRONLY, 0o666)
            fcntl.flock(claim, fcntl.LOCK_EX)
    return open_to_role[:count]
