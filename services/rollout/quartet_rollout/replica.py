"""An engine with a policy version: it samples only from weights that it has wholly received."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from quartet.concurrency import until
from quartet.errors import InputError, StateError
from quartet.v1 import rollout_pb2
from quartet_rollout.engine import Engine, Group, Response, Sampling


class Replica:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._version: int | None = 0
        self._joined = False
        self._calls = 0
        self._updating = asyncio.Lock()

    async def generate(
        self, groups: Sequence[Group], sampling: Sampling, version: int
    ) -> AsyncGenerator[list[Response], None]:
        async with self._updating:
            if self._version is None or self._version < version:
                held = "no whole version" if self._version is None else f"version {self._version}"
                raise StateError(f"policy version {version} was asked for, but it holds {held}")
            self._calls += 1
        try:
            async with contextlib.aclosing(self.engine.generate(groups, sampling)) as stream:
                async for responses in stream:
                    yield responses
        finally:
            self._calls -= 1

    async def join_route(self, workers: Sequence[rollout_pb2.Membership]) -> None:
        if len(workers) != len(self.engine.devices):
            raise InputError(f"each of its {len(self.engine.devices)} workers needs a route")
        async with self._updating:
            self._joined = False
            await self.engine.join_route(workers)
            self._joined = True

    async def receive_weights(self, version: int) -> None:
        async with self._updating:
            if not self._joined:
                raise StateError("no route for weights has been joined")
            self._version = None
            await self.engine.receive_weights(version)
            self._version = version

    async def sleep(self) -> None:
        async with self._updating:
            # A call that was cancelled takes a moment to end.
            await until(lambda: not self._calls, pause=0.01)
            await self.engine.sleep()
