"""Running Python that a model wrote, inside bubblewrap and nowhere else."""

import asyncio
import contextlib
import functools
import os
import select
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_NOBODY = 65534
_PYTHON = "/usr/bin/python3"
_MOST_OUTPUT_BYTES = 1 << 20
# This variable says how many processes share the machine's cores, each with its own sandboxes.
WORKERS_VARIABLE = "QUARTET_ENVIRONMENT_WORKERS"
_concurrency_limit = asyncio.Semaphore(
    len(os.sched_getaffinity(0)) // int(os.environ.get(WORKERS_VARIABLE, 1)) or 1
)


class NoSandbox(RuntimeError):
    pass


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if it passed its time or its limit of output
    output: str  # standard output and errors


def _command(memory_mib: int, processes: int) -> list[str]:
    """Returns a bubblewrap command that shows only the system's programs and a small /tmp."""
    folders = [path for path in ("/usr", "/bin", "/lib", "/lib64") if Path(path).exists()]
    return [
        *("bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--clearenv"),
        *(word for folder in folders for word in ("--ro-bind", folder, folder)),
        *("--dev", "/dev", "--remount-ro", "/dev"),
        *("--size", str(16 << 20), "--tmpfs", "/tmp", "--remount-ro", "/", "--chdir", "/tmp"),
        # bubblewrap takes one more process. Files are few and small, since /tmp is in memory.
        *("/usr/bin/prlimit", f"--as={memory_mib << 20}", f"--nproc={processes + 1}"),
        *("--nofile=32", "--core=0", f"--fsize={1 << 20}", _PYTHON, "-I", "-"),
    ]


def _user() -> dict[str, Any]:
    """Returns options that drop root, since the kernel lets root have any number of processes."""
    return {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


@functools.cache
def check() -> None:
    """Raises NoSandbox unless code can be confined here."""
    if not shutil.which("bwrap"):
        raise NoSandbox("a model's code runs only in a sandbox; install bubblewrap 0.8 or newer")
    trial = subprocess.run(_command(256, 1), input="", capture_output=True, text=True, **_user())
    if trial.returncode:
        raise NoSandbox(
            "a model's code runs only in a sandbox, which needs bubblewrap 0.8 or newer, user "
            f"namespaces and {_PYTHON}: {trial.stderr.strip():.300}"
        )


def _collect(process: subprocess.Popen[bytes], code: bytes, deadline: float) -> Outcome:
    """Sends the code, reads the output until the process ends or passes a limit, and kills it."""
    assert process.stdin is not None and process.stdout is not None
    output, status = b"", None
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    with process, contextlib.suppress(subprocess.TimeoutExpired):
        try:
            # Python reads all the code before it runs any, or stops at a syntax error.
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(code)
            while len(output) <= _MOST_OUTPUT_BYTES:
                if not poller.poll(min(max(0, deadline - time.monotonic()), 1e6) * 1000):
                    break
                if not (piece := os.read(process.stdout.fileno(), 1 << 16)):
                    status = process.wait(max(0, deadline - time.monotonic()))
                    break
                output += piece
        finally:
            process.kill()
            # The pipe closes once all the sandbox's processes are gone.
            process.stdout.read()
    return Outcome(status, output[:_MOST_OUTPUT_BYTES].decode(errors="replace"))


async def run_python(
    code: str, *, seconds: float = 5, memory_mib: int = 256, processes: int = 1
) -> Outcome:
    """Runs code with no network and none of the user's files. `memory_mib` is for each process."""
    check()
    async with _concurrency_limit:
        process = subprocess.Popen(
            _command(memory_mib, processes),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env={"PATH": os.environ["PATH"]},
            **_user(),
        )
        # A thread keeps the time. On the event loop, another episode that blocked would make a
        # program that had long finished look late.
        collecting = asyncio.get_running_loop().run_in_executor(
            None, _collect, process, code.encode(errors="replace"), time.monotonic() + seconds
        )
        try:
            return await asyncio.shield(collecting)
        finally:
            process.kill()
            await collecting
