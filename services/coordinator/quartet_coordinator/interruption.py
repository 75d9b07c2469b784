"""Ctrl-C and SIGTERM. The first lets a run save, and the second ends it at once."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine, Iterator
from typing import Any, ClassVar, TypeVar

from quartet_coordinator.terminal import report

T = TypeVar("T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Undoes what a library does to the handlers within the block, from Python or from C."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
            # As asyncio had it: a system call that the signal meets is restarted.
            signal.siginterrupt(number, False)


class Interruption:
    current: ClassVar["Interruption"]

    def __init__(self, task: asyncio.Task[Any]) -> None:
        """`task` is cancelled, unless the first signal finds someone heeding it."""
        self.asked = asyncio.Event()
        self._task, self._heeded = task, False
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        Interruption.current = self

    def _on_signal(self) -> None:
        if self._heeded and not self.asked.is_set():
            self.asked.set()
            report("Saving, and then stopping. A second signal stops at once.")
        else:
            self._task.cancel()

    @contextlib.contextmanager
    def heeding(self) -> Iterator[None]:
        """The block should end soon after `asked` is set, and the task is then cancelled."""
        self._heeded = True
        try:
            yield
        finally:
            self._heeded = False
            if self.asked.is_set():
                self._task.cancel()

    async def unless_asked(self, work: Coroutine[Any, Any, T]) -> T | None:
        task, asked = asyncio.create_task(work), asyncio.create_task(self.asked.wait())
        try:
            await asyncio.wait([task, asked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            asked.cancel()
            await asyncio.wait([task])
        return None if task.cancelled() else task.result()
