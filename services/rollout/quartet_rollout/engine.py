"""The interface between the service and an engine."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from quartet.batch import Floats, Ints
from quartet.v1 import rollout_pb2, types_pb2


@dataclass(frozen=True)
class Truncation:
    """Keeps the top-k tokens, and then applies top-p within them."""

    top_k: int
    top_p: float


@dataclass(frozen=True)
class Sampling:
    temperature: float
    stop_token_ids: frozenset[int]
    stop_strings: Sequence[str] = ()
    # Returns whether a response's last token completes one of `stop_strings`.
    completes_stop_string: Callable[[Sequence[int]], bool] = lambda _: False
    truncation: Truncation | None = None


@dataclass(frozen=True)
class Group:
    prompt: Ints
    seeds: Sequence[int]
    max_new_tokens: int
    # `GroupRequest` in rollout.proto documents these three.
    continues: int | None = None
    images: bytes = b""
    marked_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Response:
    group: int
    index: int
    token_ids: Ints
    logprobs: Floats
    versions: Sequence[tuple[int, int]]  # Each pair is a first position and a policy version.
    kept: Sequence[Sequence[int]] = ()  # These are the tokens that truncation kept at each step.
    prefilled: int = 0  # This many prompt tokens were computed for it.


class Engine(Protocol):
    devices: list[types_pb2.Device]  # There is one for each worker that receives weights.

    def generate(
        self, groups: Sequence[Group], sampling: Sampling
    ) -> AsyncGenerator[list[Response], None]:
        """Yields responses as they finish. Closing the generator abandons the rest."""

    async def join_route(self, workers: Sequence[rollout_pb2.Membership]) -> None: ...

    async def receive_weights(self, version: int) -> None:
        """Takes new weights. Running samples continue under them, or fail if the update does."""

    async def sleep(self) -> None:
        """Frees the device. The engine must be idle, and a later call wakes what it needs."""

    def close(self) -> None: ...
