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
# A worker has this long to say where an episode is stuck, or it counts as stuck itself.
_REPLY_SECONDS = 2
_keys = itertools.count(1)


class EpisodeLost(Exception):
    """An episode has failed. `kind` is its name in the metrics; the message has its traceback."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


class EpisodeInterrupted(Exception):
    """An episode has to restart, usually because its worker has ended. If several episodes may be
    to blame, `gate` lets half of them run at a time, so that the culprit soon runs alone.
    """

    def __init__(self, cause: str, suspects: int) -> None:
        super().__init__(cause)
        self.is_sole_suspect = suspects == 1
        self.gate = asyncio.Semaphore(suspects // 2) if suspects > 1 else None


@dataclass(eq=False)
class _RunningEpisode:
    episode: LiveEpisode
    outcome: asyncio.Future[dict[str, Any]] = field(default_factory=asyncio.Future)
    answers: set[asyncio.Task[None]] = field(default_factory=set)
    seconds: float = 0.0
    reply_by: float | None = None  # It is set once the episode has timed out.

    def fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


class Worker:
    def __init__(self, references: Sequence[str], log: Path, timeout: float, count: int) -> None:
        self._log, self._timeout = log, timeout
        self._running: dict[int, _RunningEpisode] = {}
        self._outbox: list[dict[str, Any]] = []
        self._busy = asyncio.Event()
        self.ready = asyncio.Future[None]()
        self.retiring = False  # If so, it takes no more episodes, and ends after its last one.
        ours, theirs = socket.socketpair()
        with theirs, log.open("ab") as output, memory_file() as shared:
            shared.write(bytes(SHARED_BYTES))
            self._shared = memoryview(mmap.mmap(shared.fileno(), SHARED_BYTES)).cast("q")
            passed = [theirs.fileno(), shared.fileno()]
            command = [sys.executable, "-P", "-u", "-m", "quartet.environment.worker"]
            self._process = subprocess.Popen(
                [*command, *map(str, passed), *references],
                env={k: v for k, v in os.environ.items() if k != TOKEN_VARIABLE}
                | {WORKERS_VARIABLE: str(count)},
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

    async def run(self, episode: LiveEpisode) -> dict[str, Any]:
        """Returns the worker's `ended` message, or raises EpisodeLost or EpisodeInterrupted."""
        if not self.is_alive:
            raise EpisodeInterrupted("", 0)
        running = self._running[key := next(_keys)] = _RunningEpisode(episode)
        self._post(kind="start", episode=key, **episode.start_message)
        self._busy.set()
        try:
            return await running.outcome
        finally:
            del self._running[key]
            for task in running.answers:
                task.cancel()
            if running.outcome.cancelled():
                self._post(kind="stop", episode=key)
            if self.retiring and not self._running:
                self.stop()

    async def _answer(self, running: _RunningEpisode, request: dict[str, Any]) -> None:
        try:
            answer = await running.episode.answer(request)
            self._post(kind="answer", episode=request["episode"], call=request["call"], **answer)
        except QuartetError as error:
            running.fail(error)
        except Exception:
            running.fail(EpisodeLost("failed", traceback.format_exc()))

    def _handle(self, message: dict[str, Any]) -> None:
        kind, running = message["kind"], self._running.get(message.get("episode", 0))
        if kind == "ready":
            self.ready.set_result(None)
        elif kind == "refused":
            self.ready.set_exception(InputError(message["cause"]))
        elif running is None or running.outcome.done():
            return
        elif kind == "ended":
            running.outcome.set_result(message)
        elif kind == "failed":
            running.fail(EpisodeLost("failed", message["cause"]))
        elif kind == "replay":
            running.fail(EpisodeInterrupted("a tool had to move to the main thread", 0))
        elif kind == "stopped":
            running.fail(self._timeout_error("waited", message["cause"]))
        else:
            running.answers.add(task := asyncio.create_task(self._answer(running, message)))
            task.add_done_callback(running.answers.discard)

    def _timeout_error(self, verb: str, stack: str) -> EpisodeLost:
        cause = f"{stack}It {verb} past environment.timeout, {self._timeout:g} s"
        return EpisodeLost("timed_out", cause)

    async def _serve(self, link: socket.socket) -> None:
        reader, self._writer = await asyncio.open_connection(sock=link, limit=MOST_LINE_BYTES)
        clock = asyncio.create_task(self._enforce_timeouts())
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
            unfinished = [r for r in self._running.values() if not r.outcome.done()]
            interruption = EpisodeInterrupted(cause, len(unfinished))
            for running in unfinished:
                running.fail(interruption)

    async def _enforce_timeouts(self) -> None:
        """While an episode blocks the worker's event loop, only that episode's clock advances."""
        stalled, last_beat = 0.0, 0
        while await self._busy.wait():
            await asyncio.sleep(_TICK_SECONDS)
            self._check_process()
            current_key, beat = self._shared
            is_responsive, last_beat = beat != last_beat, beat
            stalled += _TICK_SECONDS
            if is_responsive or current_key in self._running:
                stalled = 0
            if stalled > self._timeout:
                # A thread holds Python's lock, or a task that an ended episode left behind runs.
                return await self._abort(list(self._running.values()))
            for key, running in list(self._running.items()):
                is_charged = current_key == key or (is_responsive and not current_key)
                if is_charged and not running.episode.waiting:
                    running.seconds += _TICK_SECONDS
                if running.seconds > self._timeout and running.reply_by is None:
                    # A thread that the episode has started may run on for ever.
                    self.retiring, running.reply_by = True, time.monotonic() + _REPLY_SECONDS
                    self._post(kind="stop", episode=key)
                if current_key == key and running.reply_by and time.monotonic() > running.reply_by:
                    return await self._abort([running])
            if not self._running:
                self._busy.clear()
        return None

    def _check_process(self) -> None:
        """Notices that the worker has ended, even if one of its children holds the socket open."""
        has_ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
        if self.is_alive and os.waitid(os.P_PID, self._process.pid, has_ended):
            self._kill()

    async def _abort(self, suspects: Sequence[_RunningEpisode]) -> None:
        start = self._log.stat().st_size
        self._process.send_signal(signal.SIGUSR1)
        await asyncio.sleep(0.2)
        with self._log.open("rb") as file:
            file.seek(start)
            stack = file.read(20_000).decode(errors="replace")
        if len(suspects) == 1:
            suspects[0].fail(self._timeout_error("blocked its process", stack))
            suspects = []
        interruption = EpisodeInterrupted("its process was blocked", len(suspects))
        for running in self._running.values():
            running.fail(interruption)
        self.stop()

    def _kill(self) -> None:
        self.retiring = True
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def stop(self) -> None:
        self._kill()
        self._task.cancel()


class WorkerPool:
    def __init__(self, references: Sequence[str], settings: EnvironmentConfig, logs: Path) -> None:
        count = settings.workers
        count = min(8, len(os.sched_getaffinity(0)) // 4 or 1) if count == "auto" else count
        self._references = list(filter(None, references))
        self._logs, self._timeout = logs, settings.timeout
        self._code = function_digests(self._references)
        self._workers: list[Worker | None] = [None] * count
        self._started: list[Worker] = []

    async def get(self, index: int) -> Worker:
        """Returns a worker that is ready, and replaces the one at `index` if it is retiring."""
        worker = self._workers[index := index % len(self._workers)]
        if worker is None or worker.retiring:
            require_unchanged(self._code, *self._references)
            log = self._logs / f"environment-{index}.log"
            worker = Worker(self._references, log, self._timeout, len(self._workers))
            self._workers[index] = worker
            self._started = [*(started for started in self._started if started.is_alive), worker]
        if not worker.ready.done():
            await asyncio.wait([worker.ready], timeout=START_SECONDS)
        if not worker.ready.done():
            raise QuartetError(f"importing the environment took over {START_SECONDS} s")
        worker.ready.result()
        return worker

    async def start(self) -> None:
        await together(map(self.get, range(len(self._workers))))

    def stop(self) -> None:
        for worker in self._started:
            worker.stop()
