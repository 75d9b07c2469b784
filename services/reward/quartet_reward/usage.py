"""What a worker process costs, and how many such processes are worth running."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

MOST_WORKERS = 32
# A file's workers may take this much memory together, beyond what they share.
MEMORY_BUDGET = 2 << 30
# Below this, passing a sample to a process takes about as long as scoring it.
TRIVIAL_SECONDS = 1e-3
_LONGEST_PREEMPTION_SECONDS = 0.15
# Earlier calls keep this much of their weight when a new call is added to an average.
_DECAY = 0.95


def cores() -> int:
    return len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Usage:
    """Holds the totals of a process and its descendants."""

    cpu_seconds: float
    memory: int  # resident bytes, without mapped files


def _anonymous_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def usage_of(processes: list[psutil.Process]) -> Usage:
    cpu_seconds, memory = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            memory += _anonymous_memory(process)
    return Usage(cpu_seconds, memory)


def current_usage(process: psutil.Process) -> Usage:
    """Measures the calling process. Listing descendants is slow, so it is skipped without any."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        children = usage_of(process.children(recursive=True))
    except ChildProcessError:
        children = Usage(0, 0)
    times = os.times()
    cpu_seconds = time.process_time() + times.children_user + times.children_system
    return Usage(cpu_seconds + children.cpu_seconds, _anonymous_memory(process) + children.memory)


def open_files() -> dict[str, str]:
    targets = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            targets[link.name] = str(link.readlink())
    return targets


def holds_gpu() -> bool:
    if torch := sys.modules.get("torch"):
        # Merely asking torch whether there is a GPU opens the device.
        return bool(torch.cuda.is_initialized())
    return "/dev/nvidia-uvm" in open_files().values()


def overload() -> float:
    """Returns the ratio of runnable threads to twice the machine's cores, and at least 1."""
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return max(1, runnable / (2 * (os.cpu_count() or 1)))


class CallCost:
    """Keeps moving averages of a function's calls, which decide how many to run at once."""

    def __init__(self) -> None:
        self._calls = self._slow_calls = self._seconds = self._cpu_seconds = 0.0
        self._is_provisional = True

    def add(self, seconds: float, cpu_seconds: float, *, is_first_in_process: bool) -> None:
        """Records a call. A process's first may load things, so it counts only until the next."""
        if is_first_in_process and not self._is_provisional:
            return
        kept = 0 if self._is_provisional else _DECAY
        self._calls = self._calls * kept + 1
        self._slow_calls = self._slow_calls * kept + (seconds > TRIVIAL_SECONDS)
        self._seconds = self._seconds * kept + seconds
        self._cpu_seconds = self._cpu_seconds * kept + max(0, cpu_seconds)
        self._is_provisional = is_first_in_process

    def concurrency(self, cores: int) -> int:
        """Returns one call for each core if the function computes, and more the longer it waits.

        Calls beyond one for each core may use only half of the cores' time. Otherwise calls that
        wait for a core would look as if they waited for a network, and ever more would be started.
        """
        # A trivial call that the kernel happened to pre-empt is no reason for more workers.
        is_often_slow = self._slow_calls > max(2, self._calls / 4)
        if not is_often_slow and self._seconds < _LONGEST_PREEMPTION_SECONDS:
            return 1
        cores_per_call = max(self._cpu_seconds / self._seconds, 1e-6)
        wanted = max(cores / max(1, cores_per_call), cores / (2 * cores_per_call))
        return max(1, min(MOST_WORKERS, round(wanted)))
