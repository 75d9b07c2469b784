"""`quartet.connect`: a session in a child process, with a blocking and an async form.

The child starts the services and reads the tokenizer. So the user's process imports neither
torch nor transformers, and keeps its own event loop and signals. However that process ends, the
child sees its socket close, and stops the services.
"""

import asyncio
import functools
import inspect
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Coroutine, Generator, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from quartet.client import pipe
from quartet.client.api import SessionApi
from quartet.client.calls import Calls
from quartet.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
_Method = Callable[Concatenate[SessionApi, P], Coroutine[Any, Any, R]]


class _Connection(Calls):
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "quartet_coordinator.cli.session_host"]
        with theirs:
            # Its own process group keeps Ctrl-C away, and its lines go to standard error.
            self._process = subprocess.Popen(
                command,
                env=pipe.child_environment(),
                stdin=theirs.fileno(),
                stdout=2,
                process_group=0,
            )
        super().__init__(ours, "the session has ended", self._process.wait)

    def close(self) -> None:
        self.hang_up()
        self._process.wait()


def _arguments(method: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    arguments = inspect.signature(method).bind(None, *args, **kwargs).arguments
    del arguments["self"]
    if "path" in arguments:
        # The child does not follow this process's working folder.
        arguments["path"] = os.path.realpath(os.path.expanduser(arguments["path"]))  # noqa: PTH111
    return arguments


def _blocking(method: _Method[P, R]) -> Callable[Concatenate["Session", P], R]:
    @functools.wraps(method)
    def call(session: "Session", /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: Future[R] = session._connection.call(
            method.__name__, _arguments(method, args, kwargs)
        )
        try:
            return result.result()
        finally:
            result.cancel()

    return call


def _awaitable(
    method: _Method[P, R],
) -> Callable[Concatenate["AsyncSession", P], Coroutine[Any, Any, R]]:
    @functools.wraps(method)
    async def call(session: "AsyncSession", /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: Future[R] = session._connection.call(
            method.__name__, _arguments(method, args, kwargs)
        )
        return await asyncio.wrap_future(result)

    return call


class Session:
    """This is what `quartet.connect` returns. Close it, or use it in a `with` block."""

    sample = _blocking(SessionApi.sample)
    score = _blocking(SessionApi.score)
    logprobs = _blocking(SessionApi.logprobs)
    forward_backward = _blocking(SessionApi.forward_backward)
    optim_step = _blocking(SessionApi.optim_step)
    save = _blocking(SessionApi.save)
    restore = _blocking(SessionApi.restore)
    export = _blocking(SessionApi.export)

    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    def close(self) -> None:
        """Stops the services that the session started, and frees those that it joined."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSession:
    """This is what `quartet.connect_async` returns. Await it, or use it in `async with`."""

    sample = _awaitable(SessionApi.sample)
    score = _awaitable(SessionApi.score)
    logprobs = _awaitable(SessionApi.logprobs)
    forward_backward = _awaitable(SessionApi.forward_backward)
    optim_step = _awaitable(SessionApi.optim_step)
    save = _awaitable(SessionApi.save)
    restore = _awaitable(SessionApi.restore)
    export = _awaitable(SessionApi.export)

    def __init__(self, connection: _Connection, opening: Future[None]) -> None:
        self._connection, self._opening = connection, opening

    async def close(self) -> None:
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        try:
            await asyncio.wrap_future(self._opening)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


def _open(
    model: str | os.PathLike[str], settings: Mapping[str, object] | None, reference: bool
) -> tuple[_Connection, Future[None]]:
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a dict of a config's keys, not {settings!r:.60}")
    arguments = {"model": model, "settings": settings or {}, "reference": reference}
    # What cannot be sent is refused before a process starts.
    pipe.encode(arguments)
    connection = _Connection()
    return connection, connection.call("open", arguments)


def connect(
    model: str | os.PathLike[str],
    settings: Mapping[str, object] | None = None,
    *,
    reference: bool = True,
) -> Session:
    """Starts the services for `model`, or joins those that `settings` names, and loads them.

    `settings` has a config's keys, dotted or nested. With `reference=False`, no memory is kept
    free for a reference model.
    """
    connection, opening = _open(model, settings, reference)
    try:
        opening.result()
    except BaseException:
        connection.close()
        raise
    return Session(connection)


def connect_async(
    model: str | os.PathLike[str],
    settings: Mapping[str, object] | None = None,
    *,
    reference: bool = True,
) -> AsyncSession:
    """This is `connect` for asyncio. Its session's calls may overlap."""
    return AsyncSession(*_open(model, settings, reference))
