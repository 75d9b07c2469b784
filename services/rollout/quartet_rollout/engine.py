"""What the service needs from an engine."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from quartet.batch import Floats, Ints
from quartet.v1 import types_pb2


@dataclass(frozen=True)
class Sampling:
    temperature: float
    stop_token_ids: frozenset[int]


@dataclass(frozen=True)
class Group:
    prompt: Ints
    seeds: Sequence[int]
    max_new_tokens: int


@dataclass(frozen=True)
class Response:
    group: int
    index: int
    token_ids: Ints
    logprobs: Floats


class Engine(Protocol):
    device: types_pb2.Device

    def generate(
        self, groups: Sequence[Group], sampling: Sampling
    ) -> AsyncGenerator[list[Response], None]:
        """Yield responses as they end. Closing the generator abandons the others."""

    async def join_route(self, route: types_pb2.Route, index: int) -> None: ...

    async def receive_weights(self, version: int) -> None:
        """Called with no sample running."""

    def close(self) -> None: ...
