"""Devices, as their makers specify them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import psutil

from quartet.errors import InputError
from quartet.gpus import read_gpus, visible_gpus
from quartet.host_memory import host_memory
from quartet.precision import has_bfloat16
from quartet.rpc.info import versions
from quartet.v1 import info_pb2

GIB = 1 << 30


@dataclass(frozen=True)
class Hardware:
    name: str
    memory: float  # This is in bytes, and for a CPU it is the host's.
    flops: float = 0  # This is the dense 16-bit rate, or 0 if unknown.
    bandwidth: float = 0  # The device reads this many bytes of its memory in a second.
    link: float = 0  # It sends this many bytes a second to another GPU of its node.
    cuda: bool = True
    host: float = 0  # The host has this much memory for each GPU, or 0 if unknown.
    bfloat16: bool = True
    vllm: bool = True  # It is false if the host is known to lack vLLM.
    used: float = 0  # This many bytes were already in use, perhaps by someone else's job.

    @property
    def host_share(self) -> float:
        """Returns the host's memory for each GPU, or a usual amount if that is unknown."""
        return self.host or 3 * self.memory


GPUS = {
    gpu.name: gpu
    for gpu in [
        Hardware("B200", 178 * GIB, 2250e12, 8.0e12, 900e9),
        Hardware("H200", 140 * GIB, 989e12, 4.8e12, 450e9),
        Hardware("H100", 79 * GIB, 989e12, 3.35e12, 450e9),
        Hardware("A100-80GB", 79 * GIB, 312e12, 2.0e12, 300e9),
        Hardware("A100-40GB", 39 * GIB, 312e12, 1.55e12, 300e9),
        Hardware("L40S", 44 * GIB, 362e12, 0.86e12, 25e9),
        Hardware("RTX-4090", 23 * GIB, 165e12, 1.0e12, 25e9),
        Hardware("A10G", 22 * GIB, 70e12, 0.6e12, 25e9),
        Hardware("L4", 22 * GIB, 121e12, 0.3e12, 25e9),
        Hardware("T4", 15 * GIB, 65e12, 0.32e12, 12e9, bfloat16=False),
    ]
}


def cpu(memory: float) -> Hardware:
    cores = len(psutil.Process().cpu_affinity())
    return Hardware("CPU", memory, cores * 90e9, 20e9, 3e9, cuda=False)


def smallest_gpu(gpus: Sequence[info_pb2.Gpu], host: float, packages: Collection[str]) -> Hardware:
    """Describes a machine that has these GPUs, `host` bytes of memory and these packages."""
    smallest = min(gpus, key=lambda gpu: gpu.memory_total)
    words = set(smallest.name.upper().replace("-", " ").split())
    known = (model for key, model in GPUS.items() if set(key.split("-")) <= words)
    return replace(
        next(known, Hardware(smallest.name, 0)),
        memory=smallest.memory_total or float("inf"),
        host=host / len(gpus),
        # An older GPU beside newer ones may go unused. The loader looks at those that are taken.
        bfloat16=any(has_bfloat16(gpu.compute_capability) for gpu in gpus),
        vllm="vllm" in packages,
        used=max(gpu.memory_used for gpu in gpus),
    )


def named(name: str) -> Hardware:
    if name.lower() == "cpu":
        return cpu(host_memory().total)
    if name.upper() not in GPUS:
        raise InputError(f"--gpu should be cpu, or one of {', '.join(GPUS)}")
    return GPUS[name.upper()]


def this_machine() -> tuple[Hardware, int]:
    """Returns the smallest GPU and the number of GPUs, or else the CPU and 0."""
    if not (gpus := read_gpus(visible_gpus())):
        return named("cpu"), 0
    return smallest_gpu(gpus, host_memory().total, versions()), len(gpus)
