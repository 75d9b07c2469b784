"""CUDA graphs, with several torch engines in a process and with a device that fails."""

import asyncio
import threading

import pytest
import torch

from quartet.v1 import rollout_pb2
from quartet_rollout.service import RolloutService
from quartet_rollout.torch_engine import engine as engine_module
from quartet_rollout.torch_engine.cache import DecodeShape
from quartet_rollout.torch_engine.engine import TorchEngine
from quartet_rollout.torch_engine.graphs import CapturedSteps, capture_lock
from tests.support import oracle
from tests.support.batcher import SAMPLING, assert_true_to, groups
from tests.support.models import CONTEXT

SHAPE = DecodeShape(1, 1, 1)
FAILURE = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm"


@pytest.fixture
def request_for(tiny, device, monkeypatch):
    monkeypatch.setattr(engine_module, "local_device", lambda: device)
    return lambda architecture: rollout_pb2.RolloutServiceLoadRequest(
        model={"name": tiny(architecture), "precision": "PRECISION_FLOAT32"},
        engine="ENGINE_TORCH",
        max_length=CONTEXT,
        gpu_memory_fraction=0.1,
    )


async def generate(engine, work):
    return [response async for ended in engine.generate(work, SAMPLING) for response in ended]


def before_each_pass(engine, function):
    embeddings = engine._policy.model.get_input_embeddings()
    return embeddings.register_forward_pre_hook(lambda *_: function())


async def test_engines_of_one_process_load_sample_and_sleep_beside_each_other(tiny, request_for):
    """Each wakes with no graphs, and so captures while the other is at work."""
    work, threads = groups((3, 2), (40, 5), (17, 9), max_new_tokens=8), set()

    async def serve(architecture):
        engine, responses = await TorchEngine.start(request_for(architecture)), []
        before_each_pass(engine, lambda: threads.add(threading.get_ident()))
        for _ in range(2):
            responses += await generate(engine, work)
            await engine.sleep()
        return responses

    architectures = "llama", "qwen2"
    results = await asyncio.gather(*map(serve, architectures))
    for architecture, responses in zip(architectures, results, strict=True):
        assert_true_to(oracle.load(tiny(architecture)), work, responses)
    # Whether two threads collide is up to chance, and one cannot.
    assert len(threads) == 1


async def test_unloading_keeps_clear_of_a_capture(request_for, monkeypatch):
    service, held = RolloutService(), []
    await service.Load(request_for("llama"), None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: held.append(capture_lock.locked()))
    await service.unload()
    assert held == [True]


@pytest.mark.parametrize("failing_pass", range(1, 5))
async def test_an_error_in_any_pass_fails_the_request_and_not_the_next(
    tiny, request_for, failing_pass
):
    """On CUDA the fourth pass is the one that looks for waits."""
    engine, passes = await TorchEngine.start(request_for("llama")), []

    def fail_once():
        passes.append(None)
        if len(passes) == failing_pass:
            raise RuntimeError(FAILURE)

    before_each_pass(engine, fail_once)
    work = groups((3, 2), (9, 3), (5, 2), max_new_tokens=6)
    with pytest.raises(RuntimeError, match=FAILURE):
        await generate(engine, work)
    assert_true_to(oracle.load(tiny()), work, await generate(engine, work))


@pytest.mark.gpu
def test_a_step_is_captured_under_the_lock_and_then_replayed():
    locked = []

    def step(inputs, shape):
        locked.append(capture_lock.locked())
        return inputs * 2

    captured = CapturedSteps(step)
    for value in range(3):
        assert captured(torch.tensor([[value]], device="cuda"), SHAPE).item() == 2 * value
    # The look for waits and the capture, each after a pass that warms up.
    assert locked == [False, True, False, True]


@pytest.mark.gpu
async def test_recurrent_states_advance_within_graphs(tiny, request_for, device):
    engine = await TorchEngine.start(request_for("qwen3_5_text"))
    work = groups((3, 2), (40, 5), (17, 9), max_new_tokens=8)
    assert_true_to(oracle.load(tiny("qwen3_5_text")), work, await generate(engine, work))
    assert device.type == "cpu" or engine._batcher._runner._captured._graphs


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_runs_without_a_graph():
    captured = CapturedSteps(lambda inputs, shape: inputs * inputs.item())
    for value in range(3):
        assert captured(torch.tensor([[value]], device="cuda"), SHAPE).item() == value**2
