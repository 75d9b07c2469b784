"""Dividing the service's time among runs, in proportion to their priorities."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from quartet.rpc.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")

USUAL_PRIORITY = 10
# This holds the lease and the priority of the run that made the current call.
caller: ContextVar[tuple[str, int]] = ContextVar("caller", default=("", USUAL_PRIORITY))


@dataclass
class _Account:
    priority: int
    used: float  # These are seconds, divided by the priority.
    running: int = 0
    waiting: deque[asyncio.Future[None]] = field(default_factory=deque)


class FairQueue:
    """Admits calls up to a capacity, first those of the run that has used the least time.

    A run earns no credit by being idle.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = self._free = capacity
        self._accounts: dict[str, _Account] = {}
        self._clock = 0.0  # This is the `used` of the run that was admitted last.
        self._turn_time = 1e-3  # This is a moving average of a turn's seconds.

    def resize(self, capacity: int) -> None:
        """Changes the capacity. If it shrinks, the turns that are under way go on."""
        if capacity != self._capacity:
            self._free += capacity - self._capacity
            self._capacity = capacity
            self._admit()

    def _admit(self) -> None:
        while self._free > 0 and (queued := [a for a in self._accounts.values() if a.waiting]):
            # Turns that are under way count too, or one run would get the whole capacity at once.
            account = min(queued, key=lambda a: a.used + a.running * self._turn_time / a.priority)
            if not (turn := account.waiting.popleft()).cancelled():
                turn.set_result(None)
                self._free, self._clock = self._free - 1, max(self._clock, account.used)
                account.running += 1
        for lease, account in list(self._accounts.items()):
            if not (account.running or account.waiting) and account.used <= self._clock:
                del self._accounts[lease]

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        lease, priority = caller.get()
        account = self._accounts.setdefault(lease, _Account(priority, self._clock))
        account.waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        start = None
        try:
            await turn
            start = time.monotonic()
            yield
        finally:
            if not turn.cancelled():
                seconds = time.monotonic() - start if start else 0
                self._turn_time += (seconds - self._turn_time) / 8
                account.used += seconds / priority
                account.running -= 1
                self._free += 1
                self._admit()


class FairWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._queue = FairQueue(1)

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._queue.turn():
            return await super().run(function, *args, **kwargs)
