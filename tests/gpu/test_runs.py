"""Whole runs with the defaults for CUDA: bfloat16, ZeRO-2, recomputed layers, fused attention."""

import pytest
import torch

from tests.support.runs import Run

pytestmark = pytest.mark.gpu
TWO = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize(
    ("gpus", "transport"), [("0", "shared"), pytest.param("0,1", "collective", marks=TWO)]
)
def test_the_reward_rises(tmp_path, tiny, gpus, transport, engine, algorithm):
    run = Run(tmp_path, tiny(), gpus=gpus)
    # torch recommends this setting when memory runs out, and it must not break CUDA IPC.
    run.environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    run.train(f"algorithm={algorithm}", f"rollout.engine={engine}", "train.steps=30")
    print(run.stdout)
    assert "ZeRO-2, 1 rank, bfloat16, packed" in run.stdout
    assert f"weights  {transport}" in run.stdout
    assert run.gain > 0.15
    assert max(row["logprob_gap/mean"] for row in run.metrics) < 0.05
