"""Real NCCL. With one GPU, each process poses as another host, and NCCL uses sockets."""

import numpy as np
import pytest
import torch

from quartet.batch import Batch
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.services import sampled

pytestmark = pytest.mark.gpu
PROMPTS = [list(range(10, 80)), [0, 40, 41]]


def own_gpu(index):
    if torch.cuda.device_count() > 1:
        return {"gpus": str(index)}
    return {"gpus": "0", "NCCL_HOSTID": f"host-{index}"}


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize(("precision", "gap"), [("FLOAT32", 1e-4), ("BFLOAT16", 0.05)])
async def test_weights_cross_by_broadcast(services, tiny, engine, precision, gap):
    model = tiny("qwen2")
    async with services.trainer(**own_gpu(0)) as trainer, services.rollout(**own_gpu(1)) as rollout:
        await rollout.load(model, engine, precision)
        await trainer.load(model, precision=precision)
        await trainer.connect([rollout], "collective")
        pairs, before = sampled(PROMPTS, await rollout.generate(PROMPTS))
        for version in (1, 2, 3):
            await trainer.step(training_batch(pairs), learning_rate=1e-2)
            assert np.abs(await trainer.forward(Batch.of(pairs)) - before).mean() > 0.25
            await trainer.publish([rollout], version)
            pairs, before = sampled(PROMPTS, await rollout.generate(PROMPTS))
            assert np.abs(await trainer.forward(Batch.of(pairs)) - before).mean() < gap


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
async def test_two_ranks_give_the_plain_gradient(services, tiny, tmp_path, stage):
    pairs, plain = oracle.random_pairs(), oracle.load(tiny())
    batch = training_batch(pairs)
    backward_policy_gradient(plain, pairs, batch)
    async with services.trainer(2, gpus="0,1") as trainer:
        await trainer.load(tiny(), zero_stage=stage, micro_batch_tokens=20)
        oracle.assert_same_tensors(
            await trainer.gradients(batch, tmp_path), oracle.gradients(plain)
        )
