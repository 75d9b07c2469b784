"""Colocation: services on the same devices use their memory in alternating phases.

A service wakes by itself when it is called, so a phase only has to put the others to sleep.
"""

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from quartet.concurrency import until
from quartet.telemetry.spans import span

# A call that needs device memory is made inside its phase's guard.
PhaseGuard = Callable[[], contextlib.AbstractAsyncContextManager[None]]


class Phase(enum.Enum):
    SAMPLING = enum.auto()  # and scoring
    TRAINING = enum.auto()
    SYNC = enum.auto()


class Colocation:
    def __init__(self, clear_for: Callable[[Phase], Awaitable[None]] | None = None) -> None:
        """`clear_for` frees memory for a phase. Without it, no service sleeps or waits."""
        self._clear_for = clear_for
        self._phase: Phase | None = None
        self._users = 0
        self._changing = asyncio.Lock()

    def guard(self, phase: Phase) -> PhaseGuard:
        return partial(self._enter, phase)

    @contextlib.asynccontextmanager
    async def _enter(self, phase: Phase) -> AsyncIterator[None]:
        async with self._changing:
            if self._clear_for and self._phase is not phase:
                await until(lambda: not self._users)
                self._phase = None
                with span("sleep"):
                    await self._clear_for(phase)
                self._phase = phase
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
