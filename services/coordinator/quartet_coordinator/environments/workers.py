"""The processes that run environments, which may raise, hang, block or crash."""

import asyncio
import contextlib
import itertools
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quartet.concurrency import together
from quartet.environment.worker import MOST_LINE_BYTES, SHARED_BYTES, as_lines
from quartet.errors import InputError, QuartetError
from quartet.files import memory_file
from quartet.rpc.credentials import TOKEN_VARIABLE
from quartet.sandbox import WORKERS_VARIABLE
from quartet_coordinator.cluster.launchers.process import START_SECONDS
from quartet_coordinator.environments.episode import LiveEpisode
from quartet_coordinator.settings.agents import EnvironmentConfig
from quartet_coordinator.storage.code import function_digests, require_unchanged

_TICK_SECONDS = 0.05
# For a worker to say where an episode is stuck, before it counts as stuck itself.
_REPLY_SECONDS = 2
_keys = itertools.count(1)


class Lost(Exception):
    """The episode is. `kind` is its name in the metrics, and the message has its traceback."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


class Interrupted(Exception):
    """The episode has to start again, usually since its worker has ended. If any of several may
    be to blame, `gate` lets half of them play at a time, so that the culprit is soon alone.
    """

    def __init__(self, cause: str, suspects: int) -> None:
        super().__init__(cause)
        self.alone = suspects == 1
        self.gate = asyncio.Semaphore(suspects // 2) if suspects > 1 else None


@dataclass(eq=False)
class _RunningEpisode:
    live: LiveEpisode
    outcome: asyncio.Future[dict[str, Any]] = field(default_factory=asyncio.Future)
    answers: set[asyncio.Task[None]] = field(default_factory=set)
    seconds: float = 0.0
    overdue_since: float | None = None

    def fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


class Worker:
    def __init__(self, references: Sequence[str], log: Path, timeout: float, among: int) -> None:
        self._log, self._timeout = log, timeout
        self._seats: dict[int, _RunningEpisode] = {}
        self._outbox: list[dict[str, Any]] = []
        self._busy = asyncio.Event()
        self.ready = asyncio.Future[None]()
        self.spoilt = False  # it takes no more episodes, and ends after its last
        ours, theirs = socket.socketpair()
        with theirs, log.open("ab") as output, memory_file() as shared:
            shared.write(bytes(SHARED_BYTES))
            self._shared = memoryview(mmap.mmap(shared.fileno(), SHARED_BYTES)).cast("q")
            passed = [theirs.fileno(), shared.fileno()]
            command = [sys.executable, "-P", "-u", "-m", "quartet.environment.worker"]
            self._process = subprocess.Popen(
                [*command, *map(str, passed), *references],
                env={k: v for k, v in os.environ.items() if k != TOKEN_VARIABLE}
                | {WORKERS_VARIABLE: str(among)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=passed,
                process_group=0,
            )
        self._task = asyncio.create_task(self._serve(ours))

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def _post(self, **message: Any) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        if not self._writer.is_closing():
            for line in as_lines(list(map(json.dumps, self._outbox))):
                self._writer.write(line)
        self._outbox = []

    async def play(self, live: LiveEpisode) -> dict[str, Any]:
        """The worker's `ended` message. Raises Lost or Interrupted."""
        if not self.is_alive:
            raise Interrupted("", 0)
        seat = self._seats[key := next(_keys)] = _RunningEpisode(live)
        self._post(kind="start", episode=key, **live.start)
        self._busy.set()
        try:
            return await seat.outcome
        finally:
            del self._seats[key]
            for task in seat.answers:
                task.cancel()
            if seat.outcome.cancelled():
                self._post(kind="stop", episode=key)
            if self.spoilt and not self._seats:
                self.stop()

    async def _answer(self, seat: _RunningEpisode, request: dict[str, Any]) -> None:
        try:
            answer = await seat.live.answer(request)
            self._post(kind="answer", episode=request["episode"], call=request["call"], **answer)
        except QuartetError as error:
            seat.fail(error)
        except Exception:
            seat.fail(Lost("failed", traceback.format_exc()))

    def _handle(self, message: dict[str, Any]) -> None:
        kind, seat = message["kind"], self._seats.get(message.get("episode", 0))
        if kind == "ready":
            self.ready.set_result(None)
        elif kind == "refused":
            self.ready.set_exception(InputError(message["cause"]))
        elif seat is None or seat.outcome.done():
            return
        elif kind == "ended":
            seat.outcome.set_result(message)
        elif kind == "failed":
            seat.fail(Lost("failed", message["cause"]))
        elif kind == "replay":
            seat.fail(Interrupted("a tool had to move to the main thread", 0))
        elif kind == "stopped":
            seat.fail(self._lateness("waited", message["cause"]))
        else:
            seat.answers.add(task := asyncio.create_task(self._answer(seat, message)))
            task.add_done_callback(seat.answers.discard)

    def _lateness(self, verb: str, stack: str) -> Lost:
        return Lost("timed_out", f"{stack}It {verb} past environment.timeout, {self._timeout:g} s")

    async def _serve(self, link: socket.socket) -> None:
        reader, self._writer = await asyncio.open_connection(sock=link, limit=MOST_LINE_BYTES)
        clock = asyncio.create_task(self._keep_time())
        try:
            with contextlib.suppress(ConnectionError, ValueError):
                while (line := await reader.readline()).endswith(b"\n"):
                    for message in json.loads(line):
                        self._handle(message)
        finally:
            clock.cancel()
            self._writer.close()
            self._kill()
            cause = f"its process ended with status {self._process.returncode}; see {self._log}"
            if not self.ready.done():
                self.ready.set_exception(QuartetError(f"the environment did not start: {cause}"))
            seats = [seat for seat in self._seats.values() if not seat.outcome.done()]
            interruption = Interrupted(cause, len(seats))
            for seat in seats:
                seat.fail(interruption)

    async def _keep_time(self) -> None:
        """While the loop is held up, only the clock of the episode that is running goes on."""
        frozen, last_beat = 0.0, 0
        while await self._busy.wait():
            await asyncio.sleep(_TICK_SECONDS)
            self._check_process()
            running, beat = self._shared
            moves, last_beat = beat != last_beat, beat
            frozen = 0 if moves or running in self._seats else frozen + _TICK_SECONDS
            if frozen > self._timeout:
                # A thread holds Python's lock, or a task that an ended episode left behind runs.
                return await self._break_off(list(self._seats.values()))
            for key, seat in list(self._seats.items()):
                if (running == key or (moves and not running)) and not seat.live.waiting:
                    seat.seconds += _TICK_SECONDS
                if seat.seconds > self._timeout and seat.overdue_since is None:
                    # A thread of its own may run on for ever.
                    self.spoilt, seat.overdue_since = True, time.monotonic()
                    self._post(kind="stop", episode=key)
                late = seat.overdue_since and time.monotonic() > seat.overdue_since + _REPLY_SECONDS
                if late and running == key:
                    return await self._break_off([seat])
            if not self._seats:
                self._busy.clear()
        return None

    def _check_process(self) -> None:
        """A child of its own may hold the link open."""
        if self.is_alive and os.waitid(
            os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            self._kill()

    async def _break_off(self, suspects: Sequence[_RunningEpisode]) -> None:
        start = self._log.stat().st_size
        self._process.send_signal(signal.SIGUSR1)
        await asyncio.sleep(0.2)
        with self._log.open("rb") as file:
            file.seek(start)
            stack = file.read(20_000).decode(errors="replace")
        if len(suspects) == 1:
            suspects[0].fail(self._lateness("blocked its process", stack))
        interruption = Interrupted("its process was blocked", len(suspects) * (len(suspects) > 1))
        for seat in self._seats.values():
            seat.fail(interruption)
        self.stop()

    def _kill(self) -> None:
        self.spoilt = True
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def stop(self) -> None:
        self._kill()
        self._task.cancel()


class Workers:
    def __init__(self, references: Sequence[str], settings: EnvironmentConfig, logs: Path) -> None:
        count = settings.workers
        count = min(8, len(os.sched_getaffinity(0)) // 4 or 1) if count == "auto" else count
        self._arguments = list(filter(None, references)), logs, settings.timeout
        self._code = function_digests(self._arguments[0])
        self._places: list[Worker | None] = [None] * count
        self._all: list[Worker] = []

    async def at(self, place: int) -> Worker:
        """Started anew if need be."""
        references, logs, timeout = self._arguments
        worker = self._places[place := place % len(self._places)]
        if worker is None or worker.spoilt:
            require_unchanged(self._code, *references)
            worker = Worker(
                references, logs / f"environment-{place}.log", timeout, len(self._places)
            )
            self._places[place] = worker
            self._all = [*(own for own in self._all if own.is_alive), worker]
        if not worker.ready.done():
            await asyncio.wait([worker.ready], timeout=START_SECONDS)
        if not worker.ready.done():
            raise QuartetError(f"importing the environment took over {START_SECONDS} s")
        worker.ready.result()
        return worker

    async def start(self) -> None:
        await together(map(self.at, range(len(self._places))))

    def stop(self) -> None:
        for worker in self._all:
            worker.stop()
