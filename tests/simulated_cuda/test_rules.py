"""The simulated device refuses what CUDA refuses. The `gpu` tests also hold a real one to it."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from quartet.gpus import read_gpus, visible_gpus
from quartet.models import attention_blocks
from quartet.models.policy import Policy
from quartet.v1.types_pb2 import ModelSpec
from quartet_rollout.torch_engine.cache import DecodeShape
from quartet_rollout.torch_engine.graphs import CapturedSteps

gpu, simulated = pytest.mark.gpu, pytest.mark.simulated


def on_gpu(*values):
    return torch.tensor(values, device="cuda")


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


MIXED = {
    "sum": lambda x: x + torch.ones(2),
    "product": lambda x: x[None] @ torch.ones(2, 2),
    "concatenation": lambda x: torch.cat([x, torch.ones(2)]),
    "index": lambda x: x.index_select(0, torch.arange(2)),
    "host indexed": lambda x: torch.ones(4)[x.long()],
    "from numpy": lambda x: x * torch.from_numpy(x.cpu().numpy()),
    "written on the host": lambda x: torch.zeros(()).add_(x.sum()),
}


@gpu
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("fault", MIXED)
def test_a_host_tensor_in_a_kernel_is_refused(fault, mode):
    def run():
        with mode():
            MIXED[fault](on_gpu(1.0, 2.0))

    with pytest.raises(RuntimeError, match="device"):
        on_another_thread(run)


@gpu
def test_results_views_and_gradients_are_where_cuda_puts_them():
    host = torch.ones(3, requires_grad=True)
    weight = torch.nn.Linear(3, 2).cuda().weight
    (weight @ host.cuda() * torch.tensor(2.0))[1:].sum().backward()
    with torch.device("cuda"):
        default = torch.zeros(1)
    for tensor in (weight.T[0], weight.grad, weight.new_ones(2), torch.ones_like(weight), default):
        assert tensor.device == torch.device("cuda", 0)
    assert host.grad.device == torch.zeros_like(weight, device="cpu").device == torch.device("cpu")
    with pytest.raises(TypeError, match="numpy"):
        weight.detach().numpy()


WAITS = {
    "item": lambda x: x[0].item(),
    "condition": lambda x: bool(x.any()),
    "list": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "to the GPU": lambda x: on_gpu(1, 2),
    "mask": lambda x: x[x > 1],
    "host index": lambda x: x[[0, 1]],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeats": lambda x: x.repeat_interleave(x),
}


@gpu
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("wait", WAITS)
def test_each_wait_for_the_gpu_is_noticed(wait, mode):
    with mode():
        x = on_gpu(1, 2)
        with no_waiting():
            torch.where(x > 1, x, 0)[x - 1].sum()
            with pytest.raises(RuntimeError, match="synchronizing"):
                WAITS[wait](x)


@gpu
def test_a_graph_replays_its_kernels_and_none_of_the_python():
    x, total, factor = on_gpu(1.0, 2.0), on_gpu(0.0, 0.0), [2]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * factor[0] + 1
        total += y
    factor[0] = 100
    x.copy_(on_gpu(10.0, 20.0))
    total.zero_()
    graph.replay()
    graph.replay()
    assert (y.tolist(), total.tolist()) == ([21, 41], [42, 82])


@simulated
@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_breaks_a_capture_even_if_its_error_is_swallowed(wait):
    x = on_gpu(1, 2)
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="stream is capturing"),
    ):
        WAITS[wait](x)


@simulated
def test_another_threads_capture_breaks_a_capture_but_its_copies_do_not():
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            pass

    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"),
    ):
        assert on_another_thread(lambda: on_gpu(1).item()) == 1
        on_another_thread(capture)


@simulated
def test_a_graph_fails_once_its_memory_has_been_freed():
    x, graph = on_gpu(1.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
    assert y.isnan().all()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


@simulated
def test_a_wait_planted_in_the_engines_capture_is_caught():
    def step(inputs, shape):
        return inputs + (inputs.max().item() if torch.cuda.is_current_stream_capturing() else 0)

    with pytest.raises(RuntimeError, match="during capture"):
        CapturedSteps(step)(on_gpu([1, 2]), DecodeShape(1, 1, 1))


@simulated
@pytest.mark.parametrize("block", [attention_blocks.FlashBlock, attention_blocks.MaskedBlock])
def test_a_host_tensor_planted_in_packed_attention_is_caught(tiny, monkeypatch, block):
    build, host = block.__init__, torch.device("cpu")
    monkeypatch.setattr(block, "__init__", lambda self, pieces, _: build(self, pieces, host))
    with pytest.raises(RuntimeError, match="same device"):
        Policy.load(ModelSpec(name=tiny()), torch.device("cuda"))


@simulated
def test_nccl_refuses_host_tensors():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(on_gpu(1.0))
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
        for group in (None, dist.new_group()):
            with pytest.raises(RuntimeError, match="device type cpu"):
                dist.all_reduce(torch.ones(1), group=group)
    finally:
        dist.destroy_process_group()


@simulated
def test_nccl_refuses_two_ranks_on_one_gpu():
    store = dist.HashStore()

    def join(rank):
        group = dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options())
        group.broadcast([on_gpu(1.0)], dist.BroadcastOptions())

    with ThreadPoolExecutor(2) as threads, pytest.raises(RuntimeError, match="Duplicate GPU"):
        list(threads.map(join, range(2)))


@gpu(2)
def test_gpus_do_not_mix_and_each_thread_starts_on_the_first():
    with torch.cuda.device(1):
        second = on_gpu(1.0, 2.0)
        first = on_another_thread(lambda: on_gpu(1.0, 2.0))
    assert (first.device.index, second.device.index) == (0, 1)
    with pytest.raises(RuntimeError, match="same device"):
        first + second


@simulated
def test_nvml_counts_the_memory_of_tensors_while_they_live():
    def used():
        return read_gpus(visible_gpus())[0].memory_used

    torch.cuda.empty_cache()
    before = used()
    tensor = torch.empty(1 << 24, dtype=torch.uint8, device="cuda")
    assert used() - before == pytest.approx(1 << 24, abs=1 << 20)
    del tensor
    assert used() <= before


@simulated
def test_a_process_sees_only_its_gpus_and_runs_out_of_their_memory():
    script = """
import pynvml, torch
uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(1))
print(torch.cuda.device_count(), uuid == f"GPU-{torch.cuda.get_device_properties(0).uuid}")
torch.empty(1 << 30, device="cuda")
"""
    settings = {"SIMULATED_GPUS": "2", "CUDA_VISIBLE_DEVICES": "1", "SIMULATED_GIB": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.stdout == "1 True\n"
    assert "CUDA out of memory" in result.stderr


@simulated
def test_pytests_workers_do_not_see_each_others_memory(tmp_path):
    """Both workers hold their tensor until each has read the GPU's memory."""
    script = """
import os, time, torch
from pathlib import Path

def meet(place):
    Path(__file__).with_name(f"{place}-{os.getpid()}").touch()
    while len(list(Path(__file__).parent.glob(f"{place}-*"))) < 2:
        time.sleep(0.05)

def test_memory():
    tensor = torch.empty(1 << 24, dtype=torch.uint8, device="cuda")
    meet("allocated")
    free, total = torch.cuda.mem_get_info()
    meet("read")
    assert total - free == tensor.nbytes
"""
    (tmp_path / "test_memory.py").write_text(script)
    run = Path(__file__).with_name("run")
    command = [run, sys.executable, "-m", "pytest", "--numprocesses=2", "--dist=each"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "2 passed" in result.stdout, result.stdout
