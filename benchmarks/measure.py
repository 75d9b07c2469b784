"""Running one system, and watching its steps and its memory from outside."""

import contextlib
import functools
import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
import pynvml

from quartet.gpus import visible_gpus

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Measurement:
    rows: list[dict]  # the metrics of each step but the first, which warms up
    first_step_end: float  # seconds after the command
    first_step: float  # seconds
    memory: int  # the peak of PSS, summed over all its processes
    gpu_memory: int  # the peak in use on the first GPU
    cpu_per_step: float  # seconds, of the command's own process

    def median(self, key):
        return median(row.get(key, 0) for row in self.rows)

    @property
    def step(self):
        return self.median("time/step")


def _pss(process):
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


@functools.cache
def _gpu():
    if not (names := visible_gpus()):
        return None
    pynvml.nvmlInit()
    if names[0].isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(names[0]))
    return pynvml.nvmlDeviceGetHandleByUUID(names[0])


def _gpu_memory():
    return pynvml.nvmlDeviceGetMemoryInfo(_gpu()).used if _gpu() else 0


def measure(command, folder, environment=None, memory_every=1.0, stop_after=None):
    """`command` writes a line to `folder`/metrics.jsonl as each step ends.

    With `stop_after`, it is killed once it has done so many steps.
    """
    log, metrics = folder.with_suffix(".log"), folder / "metrics.jsonl"
    folder.mkdir()
    start = time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
    memory, gpu_memory, sampled, size, marks = 0, 0, start, 0, []
    stopped = False
    try:
        while process.poll() is None and not stopped:
            time.sleep(0.05)
            with contextlib.suppress(psutil.Error):
                if metrics.exists() and metrics.stat().st_size > size:
                    text = metrics.read_text()
                    size = len(text)
                    marks.append(
                        (time.perf_counter(), text.count("\n"), sum(process.cpu_times()[:2]))
                    )
                    stopped = marks[-1][1] == stop_after
                if stopped or time.perf_counter() - sampled > memory_every:
                    memory, sampled = max(memory, _pss(process)), time.perf_counter()
                    gpu_memory = max(gpu_memory, _gpu_memory())
    finally:
        if process.poll() is None:
            # Its services end with it, and the next system needs their memory.
            services = process.children(recursive=True)
            process.kill()
            psutil.wait_procs([process, *services], timeout=10)
    if process.returncode and not stopped:
        raise SystemExit(f"{folder.name} failed:\n{log.read_text()[-3000:]}")
    first, *rows = map(json.loads, metrics.read_text().splitlines())
    cpu = (marks[-1][2] - marks[0][2]) / max(1, marks[-1][1] - marks[0][1])
    return Measurement(rows, marks[0][0] - start, first["time/step"], memory, gpu_memory, cpu)
