"""Asking for a warm process: finding a template that fits, and controlling its fork."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from quartet.errors import InputError, QuartetError, summary
from quartet.warm.fit import LIMITS, circumstances
from quartet.warm.folder import WarmFolder, location
from quartet.warm.link import Link

RELAYED_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
)
# Each holds some hundreds of megabytes, so a package keeps only those that were last used.
_MOST_TEMPLATES = 3
_POLL_SECONDS = 0.005
_is_fork = False
_helpers: list["WarmProcess"] = []


class NotWarm(QuartetError):
    """Services are kept warm, but this process has to start cold."""


def note_fork() -> None:
    global _is_fork
    _is_fork = True


def is_fork() -> bool:
    return _is_fork


def template_pid(address: Path) -> int:
    return int(address.suffix[1:])


def connect(address: Path) -> Link:
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(address))
        return Link(client.dup())


def _start_template(folder: WarmFolder, package: str, environment: Mapping[str, str]) -> Path:
    """Returns its address, at which requests can wait while it imports."""
    for unused in folder.templates(package)[_MOST_TEMPLATES - 1 :]:
        unused.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(unnamed := folder.address(f"new-{os.urandom(8).hex()}")))
        listener.listen()
        arguments = [package, str(folder.path), str(listener.fileno())]
        template = subprocess.Popen(
            [sys.executable, "-P", "-m", "quartet.warm.template", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=template.wait, name="reaper", daemon=True).start()
    return unnamed.rename(folder.address(f"{package}.{template.pid}"))


async def _ask(address: Path, environment: Mapping[str, str]) -> Link | list[str]:
    """Returns a link on which to ask for the fork, or else what does not fit."""
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(contextlib.closing(connect(address)))
        link.send(environment=dict(environment), circumstances=circumstances(environment))
        state = Path(f"/proc/{template_pid(address)}/status")
        while not link.is_readable():
            if b"(stopped)" in state.read_bytes():
                raise ConnectionError("its process has been stopped by a signal")
            await asyncio.sleep(_POLL_SECONDS)
        reply = link.receive()
        if reply["differences"]:
            return list(reply["differences"])
        if reply["obstacle"]:
            raise NotWarm(reply["obstacle"])
        with contextlib.suppress(FileNotFoundError):
            os.utime(address)
        stack.pop_all()
        return link


async def _find_in(
    folder: WarmFolder, package: str, environment: Mapping[str, str]
) -> tuple[Link, str]:
    cause, asked = "", set[Path]()
    # The list is read anew, since another service of the run may have started a template.
    while address := next((a for a in folder.templates(package) if a not in asked), None):
        asked.add(address)
        try:
            answer = await _ask(address, environment)
        except PermissionError:
            raise
        except OSError:
            address.unlink(missing_ok=True)
            continue
        if isinstance(answer, Link):
            return answer, ""
        cause = cause or f" anew, for another {', '.join(answer)}"
    answer = await _ask(_start_template(folder, package, environment), environment)
    if not isinstance(answer, Link):
        raise NotWarm(f"a new process did not inherit its {', '.join(answer)}")
    return answer, f"importing the libraries{cause}"


async def find_template(package: str, environment: Mapping[str, str]) -> "Template | None":
    """Returns None unless services are kept warm. If no template fits, it starts one."""
    if (path := location()) is None or not os.path.isdir(path):  # noqa: PTH112
        return None
    try:
        with contextlib.closing(WarmFolder(path)) as folder:
            if not folder.holder():
                raise NotWarm("`quartet up` has ended; run it again, or `quartet down`")
            return Template(*await _find_in(folder, package, environment))
    except InputError as error:
        raise NotWarm(str(error)) from error
    except OSError as error:
        raise NotWarm(summary(error)) from error


class Template:
    """A template that has agreed to one fork."""

    def __init__(self, link: Link, delay: str) -> None:
        self._link = link
        self.delay = delay  # It says what had to be waited for, if anything.

    def close(self) -> None:
        self._link.close()

    def fork(
        self, module: str, arguments: Sequence[str], descriptors: Mapping[int, int]
    ) -> "WarmProcess":
        """Runs `python -m module`. `descriptors` maps its numbers to those of this process."""
        status = Path("/proc/self/status").read_bytes()
        request: dict[str, Any] = {
            "module": module,
            "arguments": arguments,
            "numbers": list(descriptors),
            # Asking for the mask would change it for a moment, under other threads' hands.
            "umask": int(status.partition(b"Umask:")[2].split()[0], 8),
            "limits": list(map(resource.getrlimit, LIMITS)),
            "ignored": [n for n in RELAYED_SIGNALS if signal.getsignal(n) == signal.SIG_IGN],
        }
        working_folder = os.open(".", os.O_PATH)
        try:
            self._link.send([*descriptors.values(), working_folder], **request)
            return WarmProcess(self._link, self._link.receive()["pid"])
        except OSError as error:
            self.close()
            raise NotWarm(f"{module} could not be forked: {summary(error)}") from error
        finally:
            os.close(working_folder)


class WarmProcess:
    """It is used as a `Popen` is. It leads a process group, which is killed if the asker dies."""

    def __init__(self, link: Link, pid: int) -> None:
        self._link, self.pid = link, pid
        self.returncode: int | None = None

    def _poll(self, seconds: float | None) -> int | None:
        if self.returncode is None and self._link.is_readable(seconds):
            try:
                self.returncode = self._link.receive()["status"]
            except ConnectionError:
                # Its keeper was killed, and it goes with its keeper.
                self.returncode = -signal.SIGKILL
            self._link.close()
        return self.returncode

    def poll(self) -> int | None:
        return self._poll(0)

    def wait(self, timeout: float | None = None) -> int:
        if (status := self._poll(timeout)) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
        return status

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def fork_helper(module: str, arguments: Sequence[str], passed: Sequence[int]) -> WarmProcess | None:
    """Gives a warm process a warm helper, whose standard input closes when this process ends."""
    if not _is_fork:
        return None
    # The caller's thread may have an event loop of its own.
    with contextlib.suppress(NotWarm), ThreadPoolExecutor(1) as thread:
        finding = find_template(module.partition(".")[0], os.environ)
        if template := thread.submit(asyncio.run, finding).result():
            lifeline, _ = os.pipe()
            descriptors = {0: lifeline} | {number: number for number in (1, 2, *passed)}
            _helpers.append(template.fork(module, arguments, descriptors))
            return _helpers[-1]
    return None


def helper_pids() -> list[int]:
    """Returns the helpers that still run. They are not this process's children."""
    return [helper.pid for helper in _helpers if helper.returncode is None]
