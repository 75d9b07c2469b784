"""Synchronous beside asynchronous training, with a slow scorer and long-tailed response lengths.

The scorer sleeps and each service has one thread, so the phases do not compete for cores. The model
is tiny and stops at random, which makes its lengths geometric.
"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmarks.measure import ROOT
from benchmarks.systems import prepare, run_quartet
from benchmarks.workloads import TINY

STEPS, PROMPTS, SAMPLES = 100, 4, 8
SCORER_SECONDS = PROMPTS * SAMPLES * 0.02 / 2


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    settings = [
        f"rewards=[{{function='{ROOT}/benchmarks/reward.py:slow_evens', workers=2}}]",
        "train.learning_rate=1e-2",
        "rollout.stop=['w25']",
    ]
    workload = replace(TINY, prompts=PROMPTS, samples=SAMPLES, new_tokens=256)
    print(f"\noverlap: {STEPS} steps, with a scorer that needs {SCORER_SECONDS:.2f} s for each\n")
    print("| max_staleness | step s | of the slowest phase | first reward | last ten |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        job = prepare(workload, STEPS, Path(name, "job"))
        for staleness in (0, 2):
            overrides = [*settings, f"rollout.max_staleness={staleness}"]
            rows = run_quartet(job | {"overrides": overrides}, Path(name, str(staleness))).rows
            if not staleness:
                sample = mean(row["time/sample"] for row in rows)
                train = mean(row["time/train"] + row["time/sync"] for row in rows)
            step = mean(row["time/step"] for row in rows)
            print(
                f"| {staleness} | {step:.2f} | {step / max(sample, train, SCORER_SECONDS):.2f} "
                f"| {rows[0]['reward/mean']:.3f} "
                f"| {mean(r['reward/mean'] for r in rows[-10:]):.3f} |"
            )
    print(f"\nAlone, sampling takes {sample:.2f} s, and training with its sync {train:.2f} s.")


if __name__ == "__main__":
    main()
