"""A template: it imports a package's `preload`, and then forks for each process that is asked for.

Each fork has a keeper as its parent, which reports how it ends, and kills it if the asker dies.
Neither needs the template any more, so a run outlasts `quartet down`.
"""

import contextlib
import fcntl
import importlib
import os
import resource
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from quartet.errors import summary
from quartet.parent_death import signal_on_parent_death
from quartet.start_up import importing_libraries
from quartet.warm import process
from quartet.warm.fit import LIMITS, Imports
from quartet.warm.folder import WarmFolder
from quartet.warm.link import Link

_CHECK_SECONDS, _REQUEST_SECONDS = 0.5, 5
# A fork gets its descriptors under the asker's numbers, so libraries are kept away from these.
_RESERVED_DESCRIPTORS = 256


@contextlib.contextmanager
def _reserving_descriptors() -> Iterator[None]:
    reserved = [os.dup(0) for _ in range(_RESERVED_DESCRIPTORS)]
    try:
        yield
    finally:
        for descriptor in reserved:
            os.close(descriptor)


def _check_can_fork() -> None:
    torch = sys.modules.get("torch")
    if not (pid := os.fork()):
        os._exit(bool(torch and (torch.cuda._is_in_bad_fork() or torch.cuda.is_initialized())))
    if os.waitpid(pid, 0)[1]:
        raise RuntimeError("a library started CUDA when it was imported")
    # BLAS has stopped its threads for that fork, and Arrow's allocator, which may lose its own,
    # gives it another name. A fork would wait for ever for those of Python or OpenMP.
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    if names.count(Path("/proc/self/comm").read_text()) > 1:
        raise RuntimeError("a library started a thread when it was imported")


class _Template:
    def __init__(self, package: str) -> None:
        self._package, self._obstacle = package, ""
        self.imports = Imports(self._load)

    def _load(self) -> None:
        try:
            with _reserving_descriptors(), importing_libraries():
                importlib.import_module(f"{self._package}.preload").preload()
            _check_can_fork()
        except Exception as error:
            self._obstacle = summary(error)

    def serve(self, listener: socket.socket, folder: WarmFolder) -> tuple[Link, dict[str, str]]:
        """Returns only in a keeper, with the link to the asker, and the fork's environment."""
        address = folder.address(f"{self._package}.{os.getpid()}")
        listener.settimeout(_CHECK_SECONDS)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while address.exists() and folder.holder():
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                link = stack.enter_context(contextlib.closing(Link(listener.accept()[0])))
                # This comes first, since a newer Quartet may ask in another way.
                if self.imports.are_outdated():
                    break
                if not link.is_readable(_REQUEST_SECONDS):
                    continue
                request = link.receive()
                environment = request["environment"]
                differences = self.imports.differences(environment, request["circumstances"])
                if differences or self._obstacle:
                    link.send(differences=differences, obstacle=self._obstacle)
                elif not os.fork():
                    stack.pop_all()
                    return link, environment | self.imports.written
        address.unlink(missing_ok=True)
        os._exit(0)


def _keep(pid: int, link: Link) -> NoReturn:
    def kill_when_abandoned() -> None:
        link.is_readable(None)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    # What signals all of a job's processes must leave the fork its time to save.
    for number in process.RELAYED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        link.send(status=status)
    os._exit(0)


def _take_descriptors(received: list[int], numbers: list[int]) -> None:
    free = max(numbers, default=0) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, free) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _become(request: dict[str, Any], environment: dict[str, str]) -> None:
    """Takes on what a child of the asker would have inherited."""
    for limit, values in zip(LIMITS, request["limits"], strict=True):
        resource.setrlimit(limit, values)
    *descriptors, working_folder = request["descriptors"]
    os.fchdir(working_folder)
    os.close(working_folder)
    _take_descriptors(descriptors, request["numbers"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))  # type: ignore[union-attr]
    # Python reseeds `random` itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    sys.argv[1:] = request["arguments"]
    process.note_fork()


def _fork(link: Link, environment: dict[str, str]) -> str:
    """Returns only in the fork, with the module that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        link.send(differences=[], obstacle="")
        request = link.receive()
    except OSError:
        os._exit(0)
    for number in process.RELAYED_SIGNALS:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in request["ignored"] else usual)
    if pid := os.fork():
        for descriptor in request["descriptors"]:
            os.close(descriptor)
        _keep(pid, link)
    signal_on_parent_death(signal.SIGKILL)
    os.setsid()
    with contextlib.closing(link):
        link.send(pid=os.getpid())
    _become(request, environment)
    return str(request["module"])


def main(package: str, path: str, descriptor: str) -> None:
    with (
        socket.socket(fileno=int(descriptor)) as listener,
        contextlib.closing(WarmFolder(Path(path))) as folder,
    ):
        template = _Template(package)
        # It must not keep the first asker's disk in use.
        os.chdir("/")
        link, environment = template.serve(listener, folder)
    runpy.run_module(_fork(link, environment), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
