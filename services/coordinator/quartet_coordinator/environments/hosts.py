"""Where a worker runs: in a process of its own, or on a thread of `quartet.train`'s caller."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from quartet.caller.link import Caller
from quartet.rpc.credentials import TOKEN_VARIABLE
from quartet.sandbox import WORKERS_VARIABLE


class Host(Protocol):
    def start(self, descriptors: Sequence[int], references: Sequence[str]) -> None:
        """`descriptors` are the worker's socket and its shared memory."""

    def has_ended(self) -> bool:
        """This is true even if one of the worker's children still holds its socket open."""

    async def stack(self) -> str:
        """Returns where a blocked worker is."""

    def kill(self) -> str:
        """Ends the worker as far as it can be ended, and returns how it ended."""


class WorkerProcess:
    def __init__(self, log: Path, count: int) -> None:
        self._log, self._count = log, count

    def start(self, descriptors: Sequence[int], references: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-u", "-m", "quartet.environment.worker"]
        with self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors), *references],
                env={k: v for k, v in os.environ.items() if k != TOKEN_VARIABLE}
                | {WORKERS_VARIABLE: str(self._count)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                process_group=0,
            )

    def has_ended(self) -> bool:
        if self._process.returncode is not None:
            return True
        return bool(os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    async def stack(self) -> str:
        start = self._log.stat().st_size
        self._process.send_signal(signal.SIGUSR1)
        await asyncio.sleep(0.2)
        with self._log.open("rb") as file:
            file.seek(start)
            return file.read(20_000).decode(errors="replace")

    def kill(self) -> str:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return f"its process ended with status {self._process.wait()}; see {self._log}"


class CallerThread:
    """It ends when its socket is closed. If it is blocked then, it is left behind."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def start(self, descriptors: Sequence[int], references: Sequence[str]) -> None:
        self._caller.start_worker(descriptors, references)

    def has_ended(self) -> bool:
        return False

    async def stack(self) -> str:
        return ""

    def kill(self) -> str:
        return "its thread in the process that called quartet.train has ended"
