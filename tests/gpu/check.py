"""The most informative checks of a GPU, in order, within a limit of time.

Each stage has a share of the time, and also gets what the earlier ones left. Whatever has finished
is in the output folder at once, so a check that is cut short keeps its results.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from quartet.gpus import driver_version, read_gpus, visible_gpus

ROOT = Path(__file__).parents[2]
_SECONDS_TO_STOP = 3
_GRPO = "tests/gpu/test_runs.py::test_the_reward_rises[0-shared-torch-grpo]"
_NCCL = "tests/gpu/test_nccl.py"
# It reads the memory of the whole GPU, so no other test may run beside it.
_ALONE = "tests/gpu/test_large_models.py::test_sleep_gives_the_gpus_memory_back"


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # of the time
    arguments: list[str]  # of Python


def ordered_stages(workload, workers, select):
    pytest = ["-m", "pytest", "-p", "tests.gpu.results", "-m", "gpu and not vllm and not slow"]
    rest = [f"--deselect={test}" for test in (_GRPO, _NCCL, _ALONE)]
    rest += ["-k", select] if select else []
    rest += [f"--numprocesses={workers}", "--dist=worksteal"] if workers > 1 else []
    return [
        Stage("grpo", 0.2, [*pytest, _GRPO]),
        Stage("nccl", 0.2, [*pytest, _NCCL, _ALONE]),
        Stage("tests", 0.3, [*pytest, *rest]),
        Stage("mfu", 0.3, ["-m", "benchmarks", workload, "--steps=2", "--peers", "plain"]),
    ]


def run_stage(stage, seconds, folder):
    """Returns how it ended. No process of it is left, however it ends."""
    variables = {
        "QUARTET_TEST_RESULTS": str(folder / f"{stage.name}.jsonl"),
        "PYTHONUNBUFFERED": "1",
        # Tests that run side by side would otherwise each spin on every core.
        "OMP_NUM_THREADS": "1",
    }
    with (folder / f"{stage.name}.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *stage.arguments],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds - _SECONDS_TO_STOP) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_SECONDS_TO_STOP)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def findings(stage, folder):
    """Lines on the stage's tests, or the end of its output if it has none."""
    path = folder / f"{stage.name}.jsonl"
    if not path.exists():
        return (folder / f"{stage.name}.log").read_text(errors="replace").splitlines()[-20:]
    # The last line may have been cut off.
    tests = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    counts = Counter(test["outcome"] for test in tests)
    return [
        ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())),
        *(f"failed: {test['test']}" for test in tests if test["outcome"] == "failed"),
    ]


def run_stages(stages, seconds, folder):
    """Returns whether all of them passed."""

    def report(text):
        print(text, flush=True)
        with (folder / "summary.txt").open("a") as summary:
            print(text, file=summary)

    deadline, outcomes = time.monotonic(), []
    cards = ", ".join(gpu.name for gpu in read_gpus(visible_gpus()))
    python = sys.version.split()[0]
    report(f"{cards}; driver {driver_version()}, torch {version('torch')}, Python {python}")
    for stage in stages:
        start, deadline = time.monotonic(), deadline + stage.share * seconds
        report(f"\n{stage.name}, for at most {deadline - start:.0f} s")
        try:
            outcomes.append(run_stage(stage, deadline - start, folder))
            report(f"  {outcomes[-1]} after {time.monotonic() - start:.0f} s")
        finally:
            report("\n".join(f"  {line}" for line in findings(stage, folder)))
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.check", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results; it must be new or empty")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--workload", default="7b-width", help="of the benchmark")
    parser.add_argument("--select", help="narrows the third stage's tests, like pytest's -k")
    parser.add_argument(
        "--workers",
        type=int,
        default=len(os.sched_getaffinity(0)) // 3,
        help="tests at a time in the third stage",
    )
    options = parser.parse_args()
    if not visible_gpus():
        parser.error("there is no GPU; tests/simulated_cuda/run can stand in for one")
    options.folder.mkdir(parents=True, exist_ok=True)
    if any(options.folder.iterdir()):
        parser.error(f"{options.folder} is not empty")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the check was cut short"))
    stages = ordered_stages(options.workload, options.workers, options.select)
    sys.exit(not run_stages(stages, options.minutes * 60, options.folder.resolve()))


if __name__ == "__main__":
    main()
