"""The time from typing `quartet train` to the end of its first step, on a tiny model."""

import argparse
import itertools
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.models import save_model
from tests.support.runs import Run, quartet, wait_until
from tests.support.warm import kept_warm, warm_processes

REWARD = "def score(prompt, response, label):\n    return response.count('a') + {}\n"
numbers = itertools.count()


def first_step(run, *settings):
    run.dir = run.home / f"run-{next(numbers)}"
    settings = f"run.dir={run.dir}", "rewards=[{function='reward.py:score'}]", *settings
    start = time.perf_counter()
    process = run.start(*settings, stdout=subprocess.DEVNULL, stderr=None)
    wait_until(lambda: run.step or process.poll() is not None, pause=0.005)
    seconds = time.perf_counter() - start
    if process.wait():
        raise SystemExit("the run failed")
    return seconds


def show(case, measure, repeats):
    times = [measure() for _ in range(repeats)]
    print(f"| {case} | {median(times):.2f} ({min(times):.2f}-{max(times):.2f}) |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_step", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as name:
        run, root = Run(Path(name), save_model(Path(name, "model"), "llama")), Path(name, "warm")
        (reward := run.home / "reward.py").write_text(REWARD.format(0))

        def edited():
            reward.write_text(REWARD.format(bonus := 100 * next(numbers)))
            seconds = first_step(run)
            assert run.metrics[0]["reward/mean"] >= bonus
            return seconds

        def sweep():
            settings = "train.learning_rate=1e-5,3e-5", "run.seed=0,1"
            folder, start = f"run.dir=sweep-{next(numbers)}", time.perf_counter()
            quartet("sweep", run.config, *settings, folder, env=run.environment, cwd=run.home)
            return time.perf_counter() - start

        # This fills the caches of files and of bytecode.
        first_step(run)
        print("\n| Case | Seconds (range) |\n| --- | --- |")
        show("cold", lambda: first_step(run), repeats)
        show("a whole sweep of 4 runs, cold", sweep, 1)
        run.environment["QUARTET_WARM"] = str(root)
        show("that sweep, warming its own services", sweep, 1)
        start = time.perf_counter()
        with kept_warm(root, run.environment):
            up = time.perf_counter() - start
            memory = sum(process.memory_full_info().pss for process in warm_processes(root))
            show("that sweep, after `quartet up`", sweep, 1)
            show("warm", lambda: first_step(run), repeats)
            show("warm, with an edited reward", edited, repeats)
            show("warm, with LoRA", lambda: first_step(run, "model.lora_rank=4"), repeats)
        print(f"\n`quartet up` took {up:.1f} s, and held {memory / 2**30:.2f} GiB.")


if __name__ == "__main__":
    main()
