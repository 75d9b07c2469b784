"""A service as a child process."""

import asyncio
import contextlib
import math
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from quartet.errors import QuartetError, memory_advice
from quartet.rpc.network import join_address
from quartet.rpc.process import is_stopped
from quartet.telemetry.export import FLUSH_SECONDS, exports, flush_exports
from quartet.warm.process import Template, WarmProcess

START_SECONDS = 600
_POLL_SECONDS, _START_POLL_SECONDS = 0.1, 0.01
_ERROR_LINE = re.compile(r"^error: |\b(ERROR|CRITICAL)\b|^[\w.]*(Error|Exception)\b")


class ServiceDied(QuartetError):
    pass


class ServiceProcess:
    """The service has a separate process group, which Ctrl-C does not reach.

    One signal ends that group. The service ends it too if this process dies, which it notices when
    its standard input closes.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        host: str = "127.0.0.1",
        port: int = 0,
        silence: float = math.inf,
        template: Template | None = None,
    ) -> None:
        """The service counts as dead once it has been stopped for `silence` seconds.

        It is forked from `template` if there is one, which must fit the command and environment.
        """
        self._silence, self._last_running = silence, time.monotonic()
        self.name = name
        self._log = self.shown_log = log
        self._address = ""
        self._address_pipe, writer = os.pipe()
        os.set_blocking(self._address_pipe, False)
        options = ["--listen", join_address(host, port), "--lifeline", "--address-fd", str(writer)]
        lifeline, self._lifeline = os.pipe()
        self._process: subprocess.Popen[bytes] | WarmProcess
        with log.open("ab") as output:
            self._log_start = output.tell()
            if template:
                module, *arguments = command[command.index("-m") + 1 :]
                descriptors = {0: lifeline, 1: output.fileno(), 2: output.fileno(), writer: writer}
                self._process = template.fork(module, [*arguments, *options], descriptors)
            else:
                self._process = subprocess.Popen(
                    [*command, *options],
                    env=environment,
                    stdin=lifeline,
                    stdout=output,
                    stderr=output,
                    pass_fds=[writer],
                    process_group=0,
                )
        os.close(writer)
        os.close(lifeline)
        self.pid = self._process.pid
        self._state = psutil.Process(self.pid)

    def announced(self) -> str:
        """Returns the service's address, or nothing if it does not listen yet."""
        with contextlib.suppress(BlockingIOError):
            self._address += os.read(self._address_pipe, 256).decode().strip()
        return self._address

    async def address(self) -> str:
        for _ in range(int(START_SECONDS / _START_POLL_SECONDS)):
            if address := self.announced():
                return address
            self.check_alive()
            await asyncio.sleep(_START_POLL_SECONDS)
        raise QuartetError(
            f"the {self.name} service did not start in {START_SECONDS} s; see {self._log}"
        )

    async def watch(self) -> None:
        while True:
            self.check_alive()
            await asyncio.sleep(_POLL_SECONDS)

    def check_alive(self) -> None:
        status = self._process.poll()
        if status is None:
            if not is_stopped(self._state):
                self._last_running = time.monotonic()
            elif time.monotonic() - self._last_running > self._silence:
                raise ServiceDied(f"the {self.name} service has been stopped by a signal")
            return
        outcome = f"exited with status {status}"
        if status < 0:
            advice = memory_advice(self.name.partition("-")[0])
            hint = f". If for lack of memory, {advice}" if status == -signal.SIGKILL else ""
            outcome = f"was killed by {signal.Signals(-status).name}{hint}"
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - (1 << 16)))
            lines = file.read().decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if _ERROR_LINE.search(line)]
        last = f"\nIts last error: {errors[-1]:.500}" if errors else ""
        raise ServiceDied(f"the {self.name} service {outcome}.{last}\nIts log is {self.shown_log}")

    def terminate(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def stop(self, grace: float = 0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._lifeline)
        os.close(self._address_pipe)


def stop_all(processes: Sequence[ServiceProcess]) -> None:
    """Services hold no unsaved state, so they only get the time to export their last spans."""
    deadline = time.monotonic()
    if exports():
        deadline += FLUSH_SECONDS
        for process in processes:
            process.terminate()
        flush_exports()
    for process in processes:
        process.stop(max(0, deadline - time.monotonic()))
