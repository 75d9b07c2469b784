"""The event loop on which the caller's async functions and environments run.

It lasts as long as the process, since a client or a semaphore stays bound to the loop that first
used it. It has a thread of its own, since a notebook's loop is waiting for the cell to end.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_BLOCKED_SECONDS = 2
_loops: list[asyncio.AbstractEventLoop] = []


def _add_loop() -> None:
    _loops.append(loop := asyncio.new_event_loop())
    threading.Thread(target=loop.run_forever, name="quartet", daemon=True).start()


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    if not _loops:
        _add_loop()
    return asyncio.run_coroutine_threadsafe(work, _loops[-1])


def replace_if_blocked() -> None:
    """A thread cannot be killed, so one that is stuck in the user's code is left behind."""
    try:
        start(asyncio.sleep(0)).result(_BLOCKED_SECONDS)
    except TimeoutError:
        _add_loop()
