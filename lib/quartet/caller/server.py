"""Answering a run's calls in the caller's process.

Plain functions and callbacks run on the thread that called `quartet.train`, as they would in the
user's script.
"""

import asyncio
import contextlib
import inspect
import itertools
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quartet.caller import event_loop, state
from quartet.caller.events import Callback, Event
from quartet.caller.objects import Objects, name_of
from quartet.caller.rows import pieces
from quartet.caller.scoring import CallableScorer, describe
from quartet.client.calls import Channel
from quartet.environment import worker
from quartet.errors import InputError, QuartetError
from quartet.rewards.function import Description, Outcome
from quartet.rewards.inputs import Inputs


async def _gathered(results: Sequence[Any]) -> list[Outcome]:
    async def awaited(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    return list(itertools.chain(*await asyncio.gather(*map(awaited, results))))


class Methods:
    """These are what the run may call."""

    def __init__(
        self,
        objects: Objects,
        callbacks: Sequence[Callback],
        holders: Mapping[str, Any],
        descriptors: socket.socket,
    ) -> None:
        self._objects, self._callbacks, self._holders = objects, callbacks, holders
        self._descriptors = descriptors
        self._scorers: dict[str, CallableScorer] = {}
        self._workers: list[Future[None]] = []  # The loop alone would not keep them alive.
        self._readers: dict[int, Iterator[object]] = {}
        self.last_error: BaseException | None = None  # from any of the user's code
        self.callback_error: Exception | None = None

    def rows(self, reference: str, reader: int) -> object:
        """Returns the next piece for this reader of a data set, or None at the end."""
        if reader not in self._readers:
            self._readers[reader] = pieces(self._objects.data_sets[reference])
        return next(self._readers[reader], None)

    def describe(self, reference: str) -> Description:
        function, note = self._objects.functions[reference], partial(setattr, self, "last_error")
        self._scorers[reference] = CallableScorer(reference, function, note)
        return self._scorers[reference].reward.description

    def score(self, reference: str, calls: Sequence[Sequence[Inputs]], timeout: float) -> object:
        results = [self._scorers[reference].score(samples, timeout) for samples in calls]
        lists = [result for result in results if isinstance(result, list)]
        return list(itertools.chain(*lists)) if len(lists) == len(results) else _gathered(results)

    def estimate(self, reference: str, experience: object) -> object:
        return np.asarray(self._objects.functions[reference](experience), np.float64)

    def tell(self, event: Event) -> bool:
        """Returns whether a callback has asked for the run to stop."""
        # A path arrives as text.
        event.checkpoint = event.checkpoint and Path(event.checkpoint)
        for callback in self._callbacks:
            try:
                callback(event)
            except Exception as error:
                self.callback_error = error
                raise QuartetError(f"the callback {name_of(callback)} failed") from error
        return event.stops

    def save_state(self) -> dict[str, str]:
        return state.saved(self._holders)

    def restore_state(self, texts: Mapping[str, str]) -> None:
        state.restore(self._holders, texts)

    def start_worker(self, references: list[str]) -> None:
        """Runs episodes until the run closes the socket that it has just sent."""
        link, shared = socket.recv_fds(self._descriptors, 1, 2)[1]
        event_loop.replace_if_blocked()
        self._workers.append(
            event_loop.start(worker.serve(link, shared, references, self._objects.functions))
        )


class Server:
    def __init__(self, channel: Channel, methods: Methods) -> None:
        self._channel, self._methods = channel, methods
        self._awaited: dict[int, Future[Any]] = {}
        self._cancelled: set[int] = set()

    def close(self) -> None:
        for awaited in list(self._awaited.values()):
            awaited.cancel()

    def listen(self, post: Callable[[Callable[[], None]], None]) -> None:
        """Hands each call to `post`, until the run has ended. Run this on a thread of its own."""
        for number, method, arguments in self._channel.messages():
            if method != "cancel":
                post(partial(self._answer, number, method, arguments))
                continue
            self._cancelled.add(number)
            with contextlib.suppress(KeyError):
                self._awaited[number].cancel()

    def _answer(self, number: int, method: str, arguments: Mapping[str, Any]) -> None:
        if number in self._cancelled:
            return
        try:
            result = getattr(self._methods, method)(**arguments)
            if inspect.isawaitable(result):
                self._awaited[number] = event_loop.start(self._reply_when_done(number, result))
            else:
                self._channel.send((number, result))
        except KeyboardInterrupt:
            self._channel.send((number, QuartetError("it was interrupted")))
            raise
        except (Exception, SystemExit) as error:
            self._methods.last_error = error
            if not isinstance(error, QuartetError):
                name = arguments.get("reference", "your code")
                kind = InputError if method == "rows" else QuartetError
                error = kind(f"{name} raised {describe(error)}")
            self._channel.send((number, error))

    async def _reply_when_done(self, number: int, result: Awaitable[Any]) -> None:
        try:
            self._channel.send((number, await result))
        finally:
            self._awaited.pop(number, None)
