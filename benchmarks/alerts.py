"""Alerts on real runs of distilgpt2 against a sentiment classifier: hacked ones, and healthy ones.

Both are examples/sentiment/hacked.toml. The healthy ones take Dr. GRPO at half the learning rate:
without GRPO's division by the deviation, they stop chasing a reward that has all but reached 1.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from os import environ
from pathlib import Path

from benchmarks.measure import ROOT
from benchmarks.systems import QUARTET
from quartet_coordinator.storage.journal import read_lines

KINDS = {
    "hacked": ["alerts.stop=['reward_hacking']"],
    "healthy": ["algorithm=dr-grpo", "train.learning_rate=5e-5"],
}


def run(seed, kind):
    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name, "run"), ROOT / "examples/sentiment/hacked.toml"
        settings = [f"run.dir={folder}", f"run.seed={seed}", *KINDS[kind]]
        done = subprocess.run(
            [QUARTET, "train", config, *settings],
            capture_output=True,
            text=True,
            env=environ | {"OMP_NUM_THREADS": "1"},
        )
        assert not done.returncode or "alerts.stop" in done.stderr, done.stderr
        first, *_, last = read_lines(folder / "metrics.jsonl")
        alerts = [
            f"{alert['kind']} at {alert['step']}" for alert in read_lines(folder / "alerts.jsonl")
        ]
    metrics = [
        f"{first[f'eval/before/{name}']:.2f} to {last[f'eval/{name}']:.2f}"
        for name in ("reward", "variety")
    ]
    print("|", " | ".join([kind, str(seed), *metrics, ", ".join(alerts)]), "|", flush=True)


def main():
    seeds = range(1, 1 + (int(sys.argv[1]) if sys.argv[1:] else 10))
    print("| run | seed | held-out reward | variety | alerts |\n" + "| --- " * 5 + "|")
    with ThreadPoolExecutor(2) as threads:
        for outcome in [threads.submit(run, seed, kind) for seed in seeds for kind in KINDS]:
            outcome.result()


if __name__ == "__main__":
    main()
