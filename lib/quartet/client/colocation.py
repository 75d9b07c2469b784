"""Services on the same devices, taking turns in their memory.

Each wakes by itself when it is called, so a turn only has to put the others to sleep.
"""

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from quartet.concurrency import until
from quartet.telemetry.spans import span

PhaseGuard = Callable[[], contextlib.AbstractAsyncContextManager[None]]


class Phase(enum.Enum):
    SAMPLING = enum.auto()  # and scoring
    TRAINING = enum.auto()
    SYNC = enum.auto()


class Colocation:
    def __init__(self, clear_for: Callable[[Phase], Awaitable[None]] | None = None) -> None:
        """Without `clear_for`, no one ever sleeps or waits."""
        self._clear_for = clear_for
        self._phase: Phase | None = None
        self._users = 0
        self._changing = asyncio.Lock()

    def of(self, phase: Phase) -> PhaseGuard:
        return partial(self._take, phase)

    @contextlib.asynccontextmanager
    async def _take(self, phase: Phase) -> AsyncIterator[None]:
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
