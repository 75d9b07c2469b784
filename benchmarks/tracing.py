"""What telemetry adds to a step of the `short` workload's shape, on a model that costs nothing."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean

from benchmarks.systems import prepare, run_quartet
from benchmarks.workloads import TINY, WORKLOADS
from tests.support.otlp import Receiver

STEPS = 150
VARIABLE = "OTEL_EXPORTER_OTLP_ENDPOINT"


def main():
    hollow = replace(
        WORKLOADS["short"], model=TINY.model, source="made-up", reward_model="", prompt_tokens=8
    )
    with Receiver().serving() as dead:
        pass
    print(f"\ntracing: the mean of {STEPS} steps\n\n| collector | step ms |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as name, Receiver().serving() as live:
        job = prepare(hollow, STEPS, Path(name, "job"))
        for kind, endpoint in {"none": "", "live": live, "dead": dead}.items():
            os.environ[VARIABLE] = endpoint
            rows = run_quartet(job, Path(name, kind), memory_every=1e9).rows
            print(f"| {kind} | {1000 * mean(row['time/step'] for row in rows):.1f} |")


if __name__ == "__main__":
    main()
