"""Claims and readings, through real services on a stand-in for the driver's library."""

import asyncio
import contextlib
import os

import pytest

from quartet.gpus import read_gpus, visible_gpus
from quartet.rpc.peer import Peer
from quartet_coordinator.cluster.launchers.env_vars import service_command
from quartet_coordinator.cluster.launchers.process import ServiceDied, ServiceProcess
from tests.support.otlp import Receiver
from tests.support.services import CREDENTIALS, TOKEN


@pytest.fixture
def start(tmp_path, nvml):
    with contextlib.ExitStack() as stack:

        def start(role="reward", **variables):
            environment = os.environ | nvml | variables | {"QUARTET_TOKEN": TOKEN}
            environment["QUARTET_GPU_CLAIMS"] = str(tmp_path / "claims")
            process = ServiceProcess(role, service_command(role), environment, tmp_path / "log")
            stack.callback(process.stop)
            return process

        yield start


async def gpu_of(process):
    async with Peer("any", await process.address(), CREDENTIALS) as peer:
        await peer.connect(120)
        (gpu,) = (await peer.describe()).gpus
    return gpu.uuid


async def test_replicas_that_start_together_take_a_gpu_each_and_a_death_frees_one(start):
    replicas = [start(), start()]
    taken = await asyncio.gather(*map(gpu_of, replicas))
    assert sorted(taken) == ["GPU-1", "GPU-2"]
    assert await gpu_of(start()) == "GPU-0"
    with pytest.raises(ServiceDied, match="only 0 have no reward service yet"):
        await start().address()
    replicas[0].terminate()
    with pytest.raises(ServiceDied):
        await replicas[0].watch()
    assert await gpu_of(start()) == taken[0]


async def test_a_gpus_readings_are_exported(start):
    receiver = Receiver()
    with receiver.serving() as endpoint:
        process = start(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
        await gpu_of(process)
        process.terminate()
        with pytest.raises(ServiceDied, match="status 0"):
            await process.watch()
    readings = {
        name: receiver.metrics["quartet-reward", f"quartet.gpu.{name}", "GPU-1", "Card"]
        for name in ("utilization", "memory_used", "power")
    }
    assert readings == {"utilization": 0.25, "memory_used": 2**20, "power": 310.5}


@pytest.mark.gpu
def test_a_real_gpu_is_the_one_that_torch_sees():
    import torch

    gpu, seen = read_gpus(visible_gpus())[0], torch.cuda.get_device_properties(0)
    assert gpu.uuid == f"GPU-{seen.uuid}"
    assert gpu.memory_total == pytest.approx(seen.total_memory, rel=0.05)
    assert gpu.power > 0
