"""Requests to stop: Ctrl-C, SIGTERM, SIGHUP, and a closed pipe on standard output.

The first lets a run save. A second Ctrl-C or SIGTERM ends it at once.
"""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine, Iterator
from typing import Any, ClassVar, TypeVar

from quartet_coordinator.cli.streams import on_closed_pipe
from quartet_coordinator.console import report

T = TypeVar("T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Undoes what a library does to the handlers within the block, from Python or from C."""
    handlers = {number: signal.getsignal(number) for number in (*_SIGNALS, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
            # As asyncio had it: a system call that the signal meets is restarted.
            signal.siginterrupt(number, False)


class StopRequest:
    current: ClassVar["StopRequest"]

    def __init__(self, task: asyncio.Task[Any]) -> None:
        """`task` is cancelled, unless the first signal finds someone heeding it."""
        self.asked = asyncio.Event()
        self._task, self._heeded, self._stopping = task, False, False
        self._loop = asyncio.get_running_loop()
        for number in _SIGNALS:
            self._loop.add_signal_handler(number, self._on_signal)
        # Under `nohup`, a run goes on.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            self._loop.add_signal_handler(signal.SIGHUP, self._on_hangup)
        on_closed_pipe(self._on_closed_pipe)
        StopRequest.current = self

    def _on_closed_pipe(self) -> None:
        # Once the work is over, the command only has its last lines to print.
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._on_hangup)

    def _on_hangup(self) -> None:
        """One lost terminal brings several of these, so none counts as a second request."""
        if not self._stopping:
            self._on_signal()

    def _on_signal(self) -> None:
        self._stopping = True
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
