"""`make demo`, on its real models, with the defaults for CUDA."""

import os
import statistics
import subprocess
from pathlib import Path

import pytest

from tests.support.runs import QUARTET, read_lines

DEMO = Path(__file__).parents[2] / "examples/sentiment/sentiment.toml"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        pytest.param(
            "0",
            ["placement.sleep=true"],
            ["1 rank, bfloat16, packed, in turns", "weights  shared"],
            marks=pytest.mark.gpu,
            id="one-gpu-in-turns",
        ),
        pytest.param(
            "0,1,2,3",
            [],
            ["bfloat16, packed", "weights  collective"],
            marks=pytest.mark.gpu(4),
            id="four-gpus",
        ),
    ],
)
def test_the_demo_learns(tmp_path, gpus, overrides, expected):
    result = subprocess.run(
        [QUARTET, "train", DEMO, f"run.dir={tmp_path}", *overrides],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpus},
        capture_output=True,
        text=True,
    )
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    for line in expected:
        assert line in result.stdout
    metrics = read_lines(tmp_path / "metrics.jsonl")
    assert metrics[0]["reward/mean"] < 0.65
    assert statistics.mean(row["reward/mean"] for row in metrics[-3:]) >= 0.9
