"""Runs on a simulated GPU of compute capability 7.5, which has no bfloat16."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import Run

pytestmark = pytest.mark.slow
SIMULATED = Path(__file__).parents[1] / "simulated_cuda" / "run"
OLDER_GPU = ["env", "SIMULATED_CAPABILITY=7.5", "CUDA_VISIBLE_DEVICES=0", SIMULATED]


def run_on_older_gpu(home, model):
    run = Run(home, model)
    run.prefix = OLDER_GPU
    return run


@pytest.mark.parametrize(("kind", "precision"), [("llama", "float16"), ("gemma2", "float32")])
def test_a_run_takes_float16_unless_its_model_would_overflow(tmp_path, tiny, kind, precision):
    run = run_on_older_gpu(tmp_path, tiny(kind)).train("train.steps=2")
    assert f"1 rank, {precision}" in run.stdout
    for role in ("rollout", "reward"):
        (log,) = (run.dir / "logs").glob(f"{role}*")
        assert f"in torch.{precision}" in log.read_text()
    assert run.metrics[-1]["grad_norm"] > 0


def test_a_run_that_asks_for_bfloat16_is_refused(tmp_path, tiny):
    run = run_on_older_gpu(tmp_path, tiny()).train("model.precision=bfloat16", status=2)
    assert "bfloat16 needs compute capability 8.0" in run.stderr


def test_a_service_takes_float32_by_itself_and_refuses_bfloat16():
    program = (
        "from quartet.models.device import dtype_for, local_device\n"
        "from quartet.v1.types_pb2 import PRECISION_BFLOAT16, PRECISION_UNSPECIFIED\n"
        "print(dtype_for(PRECISION_UNSPECIFIED, local_device()))\n"
        "dtype_for(PRECISION_BFLOAT16, local_device())\n"
    )
    command = [*OLDER_GPU, sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "torch.float32\n"
    assert "InputError: bfloat16 needs compute capability 8.0" in result.stderr
