"""Starting the processes of `function_worker`, calling them and killing them."""

import asyncio
import contextlib
import itertools
import json
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet_reward.usage import usage_of

# `multiprocessing.connection` puts a message's length before it in this format.
_LENGTH = struct.Struct("!i")
# With these, which suit a service's tensors, a worker would never return memory that it has freed.
_ALLOCATOR_VARIABLES = ("MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_")
# Each reader runs until its process has died, even if its pool is gone, and then closes the link.
_readers: set[asyncio.Task[None]] = set()


class WorkerDied(Exception):
    pass


@dataclass(frozen=True)
class Reply:
    outcome: Mapping[str, Any]  # the samples' `outcomes`, or an `error`
    seconds: float
    cpu_seconds: float


def _with_descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _kill(process: psutil.Process) -> None:
    for victim in _with_descendants(process):
        with contextlib.suppress(psutil.Error):
            victim.kill()
    if isinstance(process, psutil.Popen):
        threading.Thread(target=process.wait, name="reaper", daemon=True).start()


class WorkerProcess:
    def __init__(self, process: psutil.Process, link: Connection, usage: Mapping[str, Any]) -> None:
        self._process = process
        self._socket = socket.socket(fileno=os.dup(link.fileno()))
        self._writer: asyncio.StreamWriter | None = None
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._note(usage)
        self._shared_memory: int = usage["shared_memory"]
        self.calls_answered = 0
        # This becomes True once a call has shown the memory that a lazily loaded model takes.
        self.is_measured = False
        # This becomes False once the process has died, or may be busy with an abandoned call.
        self.is_usable = True

    def _note(self, usage: Mapping[str, Any]) -> None:
        self._cpu_seconds: float = usage["cpu_seconds"]
        self.memory: int = usage["memory"]
        self.holds_gpu: bool = usage["holds_gpu"]

    @property
    def is_busy(self) -> bool:
        return bool(self._replies)

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._reading = asyncio.create_task(self._read_replies(reader, self._writer))
        _readers.add(self._reading)
        self._reading.add_done_callback(_readers.discard)

    async def _read_replies(self, reader: asyncio.StreamReader, link: asyncio.StreamWriter) -> None:
        with contextlib.suppress(EOFError, OSError, ValueError), contextlib.closing(link):
            while True:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                message = json.loads(await reader.readexactly(length))
                cpu_seconds = message["cpu_seconds"] - self._cpu_seconds
                self._note(message)
                self.calls_answered, self.is_measured = self.calls_answered + 1, True
                if (reply := self._replies.get(message["id"])) and not reply.done():
                    reply.set_result(Reply(message["outcome"], message["seconds"], cpu_seconds))
        self.is_usable = False
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(WorkerDied())

    async def call(self, request: Mapping[str, Any], timeout: float) -> Reply:
        """Raises TimeoutError or WorkerDied, after which the process is only to be killed."""
        assert self._writer is not None
        if self._reading.done():
            raise WorkerDied
        data = json.dumps({"id": (key := next(self._ids)), **request}).encode()
        self._writer.write(_LENGTH.pack(len(data)) + data)
        self._replies[key] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(timeout):
                return await self._replies[key]
        except BaseException:
            self.is_usable = False
            raise
        finally:
            del self._replies[key]

    def measure_stuck_call(self) -> float:
        """Updates `memory` from outside, and returns the CPU seconds since the last reply."""
        usage = usage_of(_with_descendants(self._process))
        self.memory, self.is_measured = usage.memory - self._shared_memory, True
        return usage.cpu_seconds - self._cpu_seconds

    def kill(self) -> None:
        """Kills the programs that the function has started too."""
        _kill(self._process)


class WorkerFactory:
    """Starts workers for one file. `start` blocks, and a process dies with the calling thread."""

    def __init__(self, file: FunctionFile, names: Sequence[str]) -> None:
        self._file, self._names = file, names
        self._fork_server: tuple[psutil.Popen, Connection] | None = None
        self._neighbours: dict[str, str] = {}
        # Each name maps to the function's `Description`, or to an `error`.
        self.functions: dict[str, dict[str, Any]] = {}
        self._forks = False
        self._forking = threading.Lock()

    def start(self) -> WorkerProcess:
        """Raises InputError if the file cannot be imported."""
        try:
            with self._forking if self._forks else contextlib.nullcontext():
                if self._fork_server:
                    with contextlib.suppress(EOFError, OSError):
                        return self._fork(self._fork_server[1])
                    self.close()
                return self._import()
        except (EOFError, OSError, psutil.Error) as error:
            raise InputError(
                f"the process that imported {self._file.path} died; the reward service's log may "
                "say why"
            ) from error

    def _import(self) -> WorkerProcess:
        ours, theirs = socket.socketpair()
        link = Connection(ours.detach())
        with theirs:
            module = "quartet_reward.function_worker"
            process = psutil.Popen(
                [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())],
                env={k: v for k, v in os.environ.items() if k not in _ALLOCATOR_VARIABLES},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        try:
            request = {"path": str(self._file.path), "names": self._names}
            link.send_bytes(json.dumps(request).encode())
            link.send_bytes(self._file.source)
            imported = json.loads(link.recv_bytes())
            if "error" in imported:
                raise InputError(imported["error"])
            self._check_neighbours(imported["neighbours"])
            self.functions = imported["functions"]
            if not imported["forks"]:
                with link:
                    return WorkerProcess(process, link, json.loads(link.recv_bytes()))
            worker = self._fork(link)
        except BaseException:
            _kill(process)
            raise
        self._fork_server, self._forks = (process, link), True
        return worker

    def _check_neighbours(self, hashes: Mapping[str, str]) -> None:
        """Refuses a worker that imported other versions of the user's files than the first did."""
        for path, sha256 in hashes.items():
            if self._neighbours.setdefault(path, sha256) != sha256:
                raise InputError(f"{path} has changed since {self._file.path} first imported it")

    def _fork(self, server: Connection) -> WorkerProcess:
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as link:
            with theirs, socket.socket(fileno=os.dup(server.fileno())) as requests:
                socket.send_fds(requests, [b"\0"], [theirs.fileno()])
            ready = json.loads(link.recv_bytes())
            return WorkerProcess(psutil.Process(ready["pid"]), link, ready)

    def close(self) -> None:
        if self._fork_server:
            _kill(self._fork_server[0])
            self._fork_server = None
