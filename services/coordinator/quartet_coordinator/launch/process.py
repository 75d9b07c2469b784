"""A service as a child process."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from quartet.errors import QuartetError

_START_SECONDS = 600
_POLL_SECONDS = 0.1
_ERROR_LINE = re.compile(r"^error: |\b(ERROR|CRITICAL)\b|^[\w.]*(Error|Exception)\b")


class ServiceDied(QuartetError):
    pass


class ServiceProcess:
    """It has a process group of its own, so that Ctrl-C does not reach it and one signal ends all
    that it started. It ends that group itself if this process dies, by watching its standard input.
    """

    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        self.name = name
        self._log = log
        self._address_pipe, writer = os.pipe()
        os.set_blocking(self._address_pipe, False)
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [*command, "--listen", "127.0.0.1:0", "--lifeline", "--address-fd", str(writer)],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
                process_group=0,
            )
        os.close(writer)
        self.pid = self._process.pid

    async def address(self) -> str:
        for _ in range(int(_START_SECONDS / _POLL_SECONDS)):
            with contextlib.suppress(BlockingIOError):
                if line := os.read(self._address_pipe, 256):
                    return line.decode().strip()
            self.check_alive()
            await asyncio.sleep(_POLL_SECONDS)
        raise QuartetError(
            f"the {self.name} service did not start in {_START_SECONDS} s; see {self._log}"
        )

    async def watch(self) -> None:
        while True:
            self.check_alive()
            await asyncio.sleep(_POLL_SECONDS)

    def check_alive(self) -> None:
        status = self._process.poll()
        if status is None:
            return
        ending = f"exited with status {status}"
        if status < 0:
            hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
            ending = f"was killed by {signal.Signals(-status).name}{hint}"
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - (1 << 16)))
            lines = file.read().decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if _ERROR_LINE.search(line)]
        last = f"\nIts last error: {errors[-1]:.500}" if errors else ""
        raise ServiceDied(f"the {self.name} service {ending}.{last}\nIts log is {self._log}")

    def stop(self) -> None:
        # A service holds nothing that is not in a checkpoint, so it needs no grace.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.communicate()
        os.close(self._address_pipe)
