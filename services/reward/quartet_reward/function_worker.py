"""The process in which a user's scoring functions run, on its main thread.

It imports the user's file. If that leaves it safe to fork, it becomes a fork server, whose
children share what the import loaded. Otherwise it scores samples itself. Messages are JSON,
framed by `multiprocessing.connection`.
"""

import asyncio
import faulthandler
import fcntl
import gc
import inspect
import json
import os
import random
import signal
import socket
import sys
import time
import traceback
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.kernels import use_only_installed_kernels
from quartet.parent_death import signal_on_parent_death
from quartet.rewards.calling import cause_of, reward_function, score
from quartet.rewards.function import RewardFunction
from quartet_reward.usage import TRIVIAL_SECONDS, current_usage, holds_gpu, open_files

# A GPU context takes far more host memory than this, so smaller growth needs no check for one.
_GPU_CHECK_BYTES = 8 << 20


def _send(link: Connection, **message: object) -> None:
    link.send_bytes(json.dumps(message).encode())


def _describe_function(file: FunctionFile) -> Mapping[str, Any]:
    try:
        return reward_function(file.find(), file.name).description
    except InputError as error:
        return {"error": str(error)}


class _Worker:
    def __init__(self, file: FunctionFile, link: Connection, *, is_fork: bool) -> None:
        self._file, self._link = file, link
        self._functions: dict[str, RewardFunction] = {}
        self._process = psutil.Process()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._shared_memory = current_usage(self._process).memory if is_fork else 0
        self._holds_gpu, self._memory_at_gpu_check = False, 0
        self._last_usage: dict[str, Any] = {}
        self._measured_at = 0.0  # This is the process's CPU time at the last measurement.

    def serve(self) -> NoReturn:
        _send(self._link, pid=os.getpid(), shared_memory=self._shared_memory, **self._usage())
        while True:
            # Async functions go on while the next request is awaited. A plain function is called
            # outside the event loop, so that it may start one of its own.
            if self._loop and not self._link.poll():
                self._loop.run_until_complete(self._readable())
            self._call(json.loads(self._link.recv_bytes()))

    async def _readable(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._link.fileno(), readable.set)
        await readable.wait()
        loop.remove_reader(self._link.fileno())

    def _call(self, request: dict[str, Any]) -> None:
        name, start = request["function"], time.monotonic()
        try:
            if name not in self._functions:
                self._functions[name] = reward_function(replace(self._file, name=name).find(), name)
            value = score(self._functions[name], request["samples"])
            if inspect.isawaitable(value):
                self._loop = self._loop or asyncio.new_event_loop()
                self._tasks.add(task := self._loop.create_task(self._finish(request, start, value)))
                task.add_done_callback(self._tasks.discard)
                return
            outcome: dict[str, Any] = {"outcomes": value}
        except BaseException as error:
            outcome = self._failure(error)
        self._reply(request, start, outcome)

    async def _finish(self, request: dict[str, Any], start: float, value: Awaitable[Any]) -> None:
        try:
            outcome = {"outcomes": await value}
        except BaseException as error:
            outcome = self._failure(error)
        self._reply(request, start, outcome)

    def _failure(self, error: BaseException) -> dict[str, Any]:
        cause = cause_of(error, self._file.describe)
        return {"error": cause, "traceback": traceback.format_exc()[-20_000:]}

    def _reply(self, request: dict[str, Any], start: float, outcome: dict[str, Any]) -> None:
        seconds = time.monotonic() - start
        if os.getpid() != self._process.pid:
            # The function forked, and this is the copy.
            os._exit(0)
        # An alarm that the function left running would go off in another sample's call.
        if not self._tasks:
            signal.alarm(0)
        usage = self._usage() if seconds > TRIVIAL_SECONDS else self._usage_after_trivial_call()
        _send(self._link, id=request["id"], seconds=seconds, outcome=outcome, **usage)

    def _usage_after_trivial_call(self) -> dict[str, Any]:
        """Estimates the usage, since measuring would take longer than such a call did."""
        cpu_seconds = self._last_usage["cpu_seconds"] + time.process_time() - self._measured_at
        return self._last_usage | {"cpu_seconds": cpu_seconds}

    def _usage(self) -> dict[str, Any]:
        usage = current_usage(self._process)
        if usage.memory > self._memory_at_gpu_check + _GPU_CHECK_BYTES:
            self._holds_gpu, self._memory_at_gpu_check = holds_gpu(), usage.memory
        memory = usage.memory - self._shared_memory
        self._measured_at = time.process_time()
        self._last_usage = {
            "cpu_seconds": usage.cpu_seconds,
            "memory": memory,
            "holds_gpu": self._holds_gpu,
        }
        return self._last_usage


def _is_safe_to_fork(files_before: Mapping[str, str]) -> bool:
    """Returns whether the import left no threads, connections, children or GPU context behind."""
    opened = [int(number) for number, _ in open_files().items() - files_before.items()]
    # Several processes can append to one log.
    if not all(fcntl.fcntl(number, fcntl.F_GETFL) & os.O_APPEND for number in opened):
        return False
    if psutil.Process().children() or holds_gpu():
        return False
    # Some libraries, such as NumPy's BLAS, stop their threads for a fork and so do no harm.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return psutil.Process().num_threads() == 1


def _reseed() -> None:
    """Reseeds NumPy and torch, or all forks would draw alike. Python reseeds `random` itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def _serve_forks(file: FunctionFile, link: Connection) -> None:
    """Forks a worker for each socket that arrives."""
    requests = socket.socket(fileno=os.dup(link.fileno()))
    on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The collector would write to every object, and so copy the pages that the forks share.
    gc.freeze()
    random_state: Any = random.getstate()
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if not os.fork():
            signal_on_parent_death(signal.SIGKILL)
            signal.signal(signal.SIGCHLD, on_child_exit)
            requests.close()
            link.close()
            # The first worker keeps any seeds that the file has set.
            if random_state:
                random.setstate(random_state)
            else:
                _reseed()
            os.set_inheritable(descriptors[0], False)
            _Worker(file, Connection(descriptors[0]), is_fork=True).serve()
        random_state = None
        os.close(descriptors[0])


def main(link: Connection) -> None:
    request = json.loads(link.recv_bytes())
    file = FunctionFile(Path(request["path"]), "", link.recv_bytes())
    files_before = open_files()
    try:
        file.import_module()
    except InputError as error:
        traceback.print_exc()
        _send(link, error=str(error))
        return
    functions = {name: _describe_function(replace(file, name=name)) for name in request["names"]}
    forks = _is_safe_to_fork(files_before)
    _send(link, functions=functions, forks=forks, neighbours=file.imported_neighbours())
    if forks:
        _serve_forks(file, link)
    else:
        _Worker(file, link, is_fork=False).serve()


if __name__ == "__main__":
    # A function that never returns would not see its link close.
    signal_on_parent_death(signal.SIGKILL)
    use_only_installed_kernels()
    faulthandler.enable()
    # Ctrl-C reaches the whole process group, and the service still finishes its runs' calls.
    signal.signal(signal.SIGINT, lambda *_: None)
    os.set_inheritable(descriptor := int(sys.argv.pop()), False)
    try:
        main(Connection(descriptor))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        # The user's threads could otherwise keep the process alive.
        os._exit(0)
