"""The thread on which a service's model runs."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Worker:
    """Runs calls one at a time and in order, leaving the event loop free to answer gRPC."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "model")

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        call = partial(function, *args, **kwargs)
        return await asyncio.wrap_future(self._thread.submit(contextvars.copy_context().run, call))
