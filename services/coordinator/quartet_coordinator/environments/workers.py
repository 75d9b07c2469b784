"""The workers that run environments, which may raise, hang, block or crash."""

import asyncio
import contextlib
import itertools
import json
import mmap
import os
import socket
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quartet.caller.link import caller_of
from quartet.caller.references import is_in_caller
from quartet.concurrency import together
from quartet.environment.worker import MOST_LINE_BYTES, SHARED_BYTES, as_lines
from quartet.errors import InputError, QuartetError
from quartet.files import memory_file
from quartet_coordinator.cluster.launchers.process import START_SECONDS
from quartet_coordinator.environments.episode import LiveEpisode
from quartet_coordinator.environments.hosts import CallerThread, Host, WorkerProcess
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
    def __init__(
        self, references: Sequence[str], host: Host, timeout: float, state: Mapping[str, str]
    ) -> None:
        """The environments that have state start from `state`."""
        self._host, self._timeout, self._first_state = host, timeout, state
        self._running: dict[int, _RunningEpisode] = {}
        self._outbox: list[dict[str, Any]] = []
        self._busy = asyncio.Event()
        self._states = asyncio.Queue[dict[str, Any]]()
        self.ready = asyncio.Future[bool]()  # It tells whether an environment has state.
        self.retiring = False  # If so, it takes no more episodes, and ends after its last one.
        self.is_alive = True
        ours, theirs = socket.socketpair()
        with theirs, memory_file() as shared:
            shared.write(bytes(SHARED_BYTES))
            self._shared = memoryview(mmap.mmap(shared.fileno(), SHARED_BYTES)).cast("q")
            host.start([theirs.fileno(), shared.fileno()], references)
        self._task = asyncio.create_task(self._serve(ours))

    async def exchange_state(self, texts: Mapping[str, str]) -> dict[str, str]:
        """Restores the environments that `texts` names, and returns the state of all."""
        self._post(kind="state", texts=texts)
        try:
            reply = await asyncio.wait_for(self._states.get(), self._timeout)
        except TimeoutError:
            raise QuartetError("the environment gave no state within its timeout") from None
        if "error" in reply:
            raise QuartetError(reply["error"])
        return dict(reply["texts"])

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
            if self._first_state:
                self._post(kind="restore", texts=self._first_state)
            self.ready.set_result(message["has_state"])
        elif kind == "state":
            self._states.put_nowait(message)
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
            cause = self._kill()
            self._states.put_nowait({"error": f"the environment gave no state: {cause}"})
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
            if self._host.has_ended():
                self._kill()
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

    async def _abort(self, suspects: Sequence[_RunningEpisode]) -> None:
        stack = await self._host.stack()
        if len(suspects) == 1:
            suspects[0].fail(self._timeout_error("blocked its process", stack))
            suspects = []
        interruption = EpisodeInterrupted("its process was blocked", len(suspects))
        for running in self._running.values():
            running.fail(interruption)
        self.stop()

    def _kill(self) -> str:
        self.retiring, self.is_alive = True, False
        return self._host.kill()

    def stop(self) -> None:
        self._kill()
        self._task.cancel()


class WorkerPool:
    """Callables and environments with state get one worker, so that all episodes share them."""

    def __init__(self, references: Sequence[str], settings: EnvironmentConfig, logs: Path) -> None:
        count = settings.workers
        count = min(8, len(os.sched_getaffinity(0)) // 4 or 1) if count == "auto" else count
        self._references = list(filter(None, references))
        self._callable = next(filter(is_in_caller, self._references), None)
        self._logs, self._timeout = logs, settings.timeout
        self._code = function_digests(self._references)
        self._workers: list[Worker | None] = [None] * (1 if self._callable else count)
        self._started: list[Worker] = []
        self._state: Mapping[str, str] = {}  # A worker that replaces another starts from this.
        self.has_state = False

    def _host(self, index: int) -> Host:
        if self._callable:
            return CallerThread(caller_of(self._callable))
        return WorkerProcess(self._logs / f"environment-{index}.log", len(self._workers))

    async def get(self, index: int) -> Worker:
        """Returns a worker that is ready, and replaces the one at `index` if it is retiring."""
        worker = self._workers[index := index % len(self._workers)]
        if worker is None or worker.retiring:
            require_unchanged(self._code, *self._references)
            worker = Worker(self._references, self._host(index), self._timeout, self._state)
            self._workers[index] = worker
            self._started = [*(started for started in self._started if started.is_alive), worker]
        if not worker.ready.done():
            await asyncio.wait([worker.ready], timeout=START_SECONDS)
        if not worker.ready.done():
            raise QuartetError(f"importing the environment took over {START_SECONDS} s")
        self.has_state = worker.ready.result()
        return worker

    async def start(self) -> None:
        _, *others = await together(map(self.get, range(len(self._workers))))
        if self.has_state:
            del self._workers[1:]
            for worker in others:
                worker.stop()

    async def exchange_state(self, texts: Mapping[str, str] = {}) -> Mapping[str, str]:
        if self.has_state:
            self._state = await (await self.get(0)).exchange_state(texts)
        return self._state

    def stop(self) -> None:
        for worker in self._started:
            worker.stop()
