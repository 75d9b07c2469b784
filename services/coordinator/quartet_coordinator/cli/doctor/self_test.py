"""A short run on a tiny model, through the paths that a real one takes on this machine."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import tomli_w

from quartet.errors import QuartetError
from quartet.gpus import visible_gpus
from quartet.rpc.info import versions
from quartet_coordinator.cli.doctor.machine import run_python
from quartet_coordinator.console import say

_REWARD = "def vowels(prompt, response, label):\n    return sum(map(response.count, 'aeiou'))\n"
# An update at this rate moves log-probabilities by far more than the gap, so stale weights show.
_RATE, _MOST_GAP = 0.02, 0.05


def _settings(gpus: int) -> dict[str, object]:
    """With two GPUs, weights cross by NCCL; with three, ZeRO-3's shards do too."""
    ranks = 1 if gpus in (1, 2) else 2
    on_gpus = {"trainer": list(range(ranks)), "rollout": [min(ranks, gpus - 1)]}
    return {
        "run": {"dir": "run"},
        "model": {"name": "model"},
        "data": {"train": "prompts.jsonl"},
        "rewards": [{"function": "reward.py:vowels"}],
        "rollout": {
            "max_new_tokens": 16,
            "engine": "vllm" if gpus and "vllm" in versions() else "auto",
            "gpu_memory_fraction": 0.1,
        },
        "train": {
            "steps": 3,
            "learning_rate": _RATE,
            "kl_coef": 0.0,
            "ranks": ranks,
            "zero_stage": 3,
            "max_logprob_gap": _MOST_GAP,
        },
        "weights": {"transport": "auto" if gpus == 1 else "collective"},
        "gpus": on_gpus if gpus else {},
    }


async def self_test() -> str:
    if not {"torch", "deepspeed"} <= versions().keys():
        raise QuartetError("it needs all the services; install Quartet's `all` extra")
    say("      training a tiny model, which takes up to two minutes")
    home, start = Path(tempfile.mkdtemp(prefix="quartet-doctor-")), time.monotonic()
    await run_python("-m", "quartet_trainer.tiny_model", str(home / "model"))
    (home / "reward.py").write_text(_REWARD)
    (home / "prompts.jsonl").write_text('{"prompt": "one two"}\n{"prompt": "three"}\n')
    (home / "run.toml").write_text(tomli_w.dumps(_settings(len(visible_gpus()))))
    try:
        output = await run_python("-m", "quartet_coordinator", "train", str(home / "run.toml"))
    except QuartetError as error:
        raise QuartetError(f"{error}\n      Its logs are in {home}/run/logs") from error
    rows = [json.loads(line) for line in (home / "run/metrics.jsonl").read_text().splitlines()]
    if not rows[0]["grad_norm"]:
        raise QuartetError(f"there was no gradient; its logs are in {home}/run/logs")
    shutil.rmtree(home)
    described = ("engine ", "trainer ", "weights ")
    used = [" ".join(line.split()) for line in output.splitlines() if line.startswith(described)]
    gap = max(row["logprob_gap/mean"] for row in rows)
    return f"{'; '.join(used)}; sampler within {gap:.1g} nats; {time.monotonic() - start:.0f} s"
