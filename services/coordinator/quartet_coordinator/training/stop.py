"""A request to stop a run, which lets it save first."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class StopRequest:
    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self.is_watched = False  # whether anything would act on `asked` now

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The block should end soon after `asked` is set. Its task is then cancelled."""
        self.is_watched = True
        try:
            yield
        finally:
            self.is_watched = False
            if self.asked.is_set() and (task := asyncio.current_task()):
                task.cancel()

    async def unless_asked(self, work: Coroutine[Any, Any, T]) -> T | None:
        task, asked = asyncio.create_task(work), asyncio.create_task(self.asked.wait())
        try:
            await asyncio.wait([task, asked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            asked.cancel()
            await asyncio.wait([task])
        return None if task.cancelled() else task.result()
