"""The simulated machine: its GPUs, and how much of their memory each process holds."""

import functools
import mmap
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

NAME = "Simulated GPU"
CAPABILITY = tuple(map(int, os.environ.get("SIMULATED_CAPABILITY", "9.0").split(".")))
MEMORY = int(float(os.environ.get("SIMULATED_GIB", 80)) * 2**30)
# The name of an operation that fails whenever a GPU runs it, such as `_flash_attention_forward`.
BROKEN_KERNEL = os.environ.get("SIMULATED_BROKEN_KERNEL")
# Each of pytest's workers has a machine of its own, shared with the services that it starts.
STATE = Path(os.environ["SIMULATED_STATE"], os.environ.get("PYTEST_XDIST_WORKER", "main"))
STATE.mkdir(exist_ok=True)


@dataclass(frozen=True)
class Gpu:
    index: int  # as NVML counts, whatever CUDA_VISIBLE_DEVICES says

    @property
    def uuid(self):
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{NAME} {self.index}"))


GPUS = [Gpu(index) for index in range(int(os.environ.get("SIMULATED_GPUS", 1)))]


def visible_gpus():
    """The GPUs behind cuda:0, cuda:1 and so on. As in CUDA, an unknown name ends the list."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return GPUS
    known = {name: gpu for gpu in GPUS for name in (str(gpu.index), f"GPU-{gpu.uuid}")}
    visible = []
    for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        if name.strip() not in known:
            break
        visible.append(known[name.strip()])
    return visible


@functools.cache
def own_usage():
    """The bytes that this process holds on each GPU. Writing to it tells the other processes."""
    with (STATE / str(os.getpid())).open("a+b") as file:
        file.truncate(8 * len(GPUS))
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def usage_by_process(gpu):
    """The bytes that each living process holds on the GPU."""
    usage = {}
    for path in STATE.iterdir():
        if _is_alive(path.name) and (counts := path.read_bytes()):
            usage[int(path.name)] = memoryview(counts).cast("q")[gpu.index]
    return usage


def memory_used(gpu):
    return sum(usage_by_process(gpu).values())


def _is_alive(pid):
    try:
        return bool(Path("/proc", pid, "cmdline").read_bytes())  # A zombie's is empty.
    except OSError:
        return False
