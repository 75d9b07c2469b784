"""Each method improves a held-out metric on public data. `-s` shows by how much."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.runs import quartet, read_lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
METRICS = {
    "sft": "loss",
    "sft-chat": "loss",
    "pretrain": "loss",
    "distill": "loss",
    "conditional-sft": "loss",
    "dpo": "accuracy",
    "ipo": "accuracy",
    "orpo": "loss",
    "kto": "loss",
    "reward-model": "accuracy",
    "process-reward-model": "loss",
    "rejection-sampling": "reward",
    "iterative-dpo": "reward",
}


@pytest.fixture
def examples(tmp_path):
    if "QUARTET_DATA" not in os.environ:
        pytest.skip("needs QUARTET_DATA")
    source = Path(__file__).parents[2] / "examples"
    copy = shutil.copytree(source, tmp_path / "examples", ignore=shutil.ignore_patterns("data"))
    (copy / "data").symlink_to(os.environ["QUARTET_DATA"])
    return copy


def held_out(run):
    """Each metric before and after."""
    first, *_, last = read_lines(run / "metrics.jsonl")
    names = [key.removeprefix("eval/") for key in last if key.startswith("eval/")]
    metrics = {name: (first[f"eval/before/{name}"], last[f"eval/{name}"]) for name in names}
    print(
        run.name, json.dumps({name: [round(v, 3) for v in pair] for name, pair in metrics.items()})
    )
    return metrics


@pytest.mark.parametrize("name", METRICS)
def test_a_method_improves_its_held_out_metric(examples, name):
    quartet("train", f"methods/{name}.toml", cwd=examples)
    before, after = held_out(examples / "runs" / name)[METRICS[name]]
    assert after < before if METRICS[name] == "loss" else after > before


def test_the_summarisation_recipe(examples):
    quartet("train", "summarize/cpu.toml", cwd=examples)
    sft, rm, ppo, dpo = (held_out(examples / "runs/cpu" / s) for s in ("sft", "rm", "ppo", "dpo"))
    assert sft["rouge"][1] > sft["rouge"][0]
    assert rm["accuracy"][1] > 0.5 < dpo["accuracy"][1]
    assert ppo["rm"][1] > ppo["rm"][0]
