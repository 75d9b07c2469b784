"""Runs episodes on one event loop, so that they can share clients and locks.

It is a process or, for environments that `quartet.train` got as callables, a thread of its caller.

It exchanges lines of JSON with the coordinator, each a list of messages. In shared memory it shows
whose code is running, which is how an episode that blocks the loop is told from the rest.
"""

import asyncio
import contextlib
import contextvars
import faulthandler
import itertools
import json
import mmap
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FrameType
from typing import Any

from quartet.caller import state
from quartet.environment.episode import Episode, LimitReached, loopback_without_proxy
from quartet.environment.main_thread import ThreadFaults, faults, watching_threads
from quartet.environment.streams import context_local_streams
from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.parent_death import signal_on_parent_death
from quartet.rewards.function import is_async

MOST_LINE_BYTES = 1 << 30
# The shared memory holds the running episode's id, and a heartbeat count of the event loop.
SHARED_BYTES = 16
_BEAT_SECONDS = 0.02
_MOST_MESSAGE_BYTES = 16 << 20
_USUAL_LINE_BYTES = 32 << 20
_MOST_THREADS = 4096
_episode = contextvars.ContextVar("episode", default=0)
# This is the shared memory of the worker that a task belongs to. In a caller, several share a loop.
_memory = contextvars.ContextVar("memory", default=memoryview(bytearray(SHARED_BYTES)).cast("q"))  # noqa: B039


def as_lines(messages: Sequence[str]) -> Iterator[bytes]:
    """Yields the JSON messages as one list to a line. Only large messages need several lines."""
    start, size = 0, 0
    for stop, message in enumerate(messages, 1):
        size += len(message)
        if size >= _USUAL_LINE_BYTES or stop == len(messages):
            yield f"[{','.join(messages[start:stop])}]\n".encode()
            start, size = stop, 0


class _Watched(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, and writes its episode's id to shared memory while it runs."""

    steps = 0

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def _step(self, method: Callable[..., Any], *arguments: Any) -> Any:
        running = _memory.get()
        running[0] = _episode.get()
        _Watched.steps += 1
        try:
            return method(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:
            # asyncio would let these end the loop.
            raise RuntimeError(f"the episode raised {error!r}") from error
        finally:
            running[0] = 0

    def send(self, value: Any) -> Any:
        return self._step(self.inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self.inner.throw, *error)

    def close(self) -> None:
        self.inner.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("only a task runs this")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def _frames(task: asyncio.Task[None]) -> Iterator[tuple[FrameType, int]]:
    waiting: Any = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        yield frame, frame.f_lineno
        waiting = waiting.cr_await


def _limit_in(error: BaseException) -> str:
    """Returns the limit that an error reports, even through a task group or an OpenAI client."""
    if isinstance(error, BaseExceptionGroup):
        limits = list(map(_limit_in, error.exceptions))
        return limits[0] if all(limits) else ""
    if isinstance(error, LimitReached):
        return str(error)
    return str(getattr(error, "param", "")) if getattr(error, "type", "") == "limit_reached" else ""


async def single_turn(episode: Episode) -> None:
    await episode.chat().send(episode.prompt)


class _Worker:
    def __init__(self, writer: asyncio.StreamWriter, shared: memoryview) -> None:
        self._writer, self._shared, self._beating = writer, shared, False
        self._outbox: list[str] = []
        self._calls: dict[int, dict[int, asyncio.Future[dict[str, Any]]]] = {}  # by episode
        self._call_ids = itertools.count()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._functions: dict[str, Callable[..., Any]] = {"": single_turn}
        self._holders: dict[str, Any] = {}  # the files' environments that have state

    def load(self, references: list[str], callables: Mapping[str, Callable[..., Any]]) -> None:
        self._functions |= callables
        try:
            for reference in (name for name in references if name not in callables):
                file = FunctionFile.read(reference)
                self._functions[reference] = function = file.load()
                if not is_async(function):
                    raise InputError(f"{reference} must be an `async def` that takes an episode")
                if (holder := state.holder_of(function)) is not None:
                    self._holders[f"{file.path.name}:{file.name}"] = holder
        except InputError as error:
            traceback.print_exc()
            self._post(kind="refused", cause=str(error))
        else:
            self._post(kind="ready", has_state=bool(self._holders))

    def _post(self, **message: Any) -> None:
        text = json.dumps(message)
        if len(text) > _MOST_MESSAGE_BYTES:
            if message["kind"] == "turn":
                raise LimitReached("tokens")
            raise ValueError(f"an episode may pass on {_MOST_MESSAGE_BYTES >> 20} MiB at a time")
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush, [])
        self._outbox.append(text)

    def _flush(self, seen: list[int]) -> None:
        """Sends the outbox once no task advances, so that concurrent turns arrive together."""
        if seen[-3:] != [_Watched.steps] * 3 and len(seen) < 64:
            asyncio.get_running_loop().call_soon(self._flush, [*seen, _Watched.steps])
            return
        for line in as_lines(self._outbox):
            self._writer.write(line)
        self._outbox.clear()

    async def _ask(self, key: int, kind: str, **fields: Any) -> Any:
        if (calls := self._calls.get(key)) is None:
            raise asyncio.CancelledError("the episode has ended")
        call = next(self._call_ids)
        self._post(kind=kind, episode=key, call=call, **fields)
        calls[call] = asyncio.get_running_loop().create_future()
        try:
            answer = await calls[call]
        finally:
            del calls[call]
        if "limit" in answer:
            raise LimitReached(answer["limit"])
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    async def _run_episode(self, start: dict[str, Any]) -> None:
        key, limit = start["episode"], ""
        episode, self._calls[key] = Episode(start, partial(self._ask, key)), {}
        faults.set(in_threads := ThreadFaults())
        try:
            try:
                await self._functions[start["function"]](episode)
            except BaseException as error:
                limit = _limit_in(error)
                if not (limit or in_threads.moved_a_tool or in_threads.error):
                    raise
            if in_threads.error:
                raise RuntimeError(in_threads.error)
            if in_threads.moved_a_tool:
                self._post(kind="replay", episode=key)
            else:
                self._post(kind="ended", episode=key, limit=limit, **episode._outcome())
        except BaseException:
            self._post(kind="failed", episode=key, cause=traceback.format_exc()[-20_000:])
        finally:
            del self._tasks[key]
            # Tasks that the episode left behind may hold locks that others need.
            for call in self._calls.pop(key).values():
                call.cancel()

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _beat(self) -> None:
        self._shared[1] += 1
        self._beating = bool(self._tasks)
        if self._beating:
            asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    def handle(self, message: dict[str, Any]) -> None:
        if message["kind"] == "start":
            context = contextvars.copy_context()
            context.run(_episode.set, message["episode"])
            task = asyncio.create_task(self._run_episode(message), context=context)
            self._tasks[message["episode"]] = task
            if not self._beating:
                self._beat()
        elif message["kind"] == "restore":
            state.restore(self._holders, message["texts"])
        elif message["kind"] == "state":
            try:
                state.restore(self._holders, message["texts"])
                self._post(kind="state", texts=state.saved(self._holders))
            except (InputError, ValueError) as error:
                self._post(kind="state", error=str(error))
        elif message["kind"] == "answer":
            future = self._calls.get(message["episode"], {}).get(message["call"])
            if future and not future.done():
                future.set_result(message)
        elif running := self._tasks.get(message["episode"]):
            stack = "".join(traceback.StackSummary.extract(_frames(running)).format())
            self._post(kind="stopped", episode=message["episode"], cause=stack)
            running.cancel()


async def serve(
    link: int, shared: int, references: list[str], callables: Mapping[str, Callable[..., Any]] = {}
) -> None:
    """Runs episodes until the coordinator closes the link."""
    loop = asyncio.get_running_loop()
    running = memoryview(mmap.mmap(shared, SHARED_BYTES)).cast("q")
    os.close(shared)
    _memory.set(running)
    # Tools that block each get a thread, however many episodes there are.
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    loop.set_task_factory(
        lambda loop, inner, **options: asyncio.Task(_Watched(inner), loop=loop, **options)
    )
    os.set_inheritable(link, False)
    reader, writer = await asyncio.open_connection(
        sock=socket.socket(fileno=link), limit=MOST_LINE_BYTES
    )
    worker = _Worker(writer, running)
    worker.load(references, callables)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while (line := await reader.readline()).endswith(b"\n"):
            for message in json.loads(line):
                worker.handle(message)
    worker.cancel()


@contextlib.contextmanager
def hosting_episodes() -> Iterator[None]:
    """Prepares the process for episodes that run side by side."""
    os.environ.update(loopback_without_proxy())
    with context_local_streams(), watching_threads():
        yield


async def _main() -> None:
    await serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # A loop that is blocked would never see its link close.
    signal_on_parent_death(signal.SIGKILL)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    with hosting_episodes():
        asyncio.run(_main())
