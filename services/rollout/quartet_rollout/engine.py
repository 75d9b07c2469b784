"""What the service needs from an engine."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from quartet.batch import Floats, Ints
from quartet.v1 import rollout_pb2, types_pb2


@dataclass(frozen=True)
class Truncation:
    """Top-k, then top-p within those k."""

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
    # As in `GroupRequest`.
    continues: int | None = None
    images: bytes = b""
    marked_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Response:
    group: int
    index: int
    token_ids: Ints
    logprobs: Floats
    versions: Sequence[tuple[int, int]]  # where each policy version's tokens start, and the version
    kept: Sequence[Sequence[int]] = ()  # under truncation, what could have been drawn at each token
    prefilled: int = 0  # of the prompt's tokens, those that were computed for it


class Engine(Protocol):
    devices: list[types_pb2.Device]  # of each worker that receives weights

    def generate(
        self, groups: Sequence[Group], sampling: Sampling
    ) -> AsyncGenerator[list[Response], None]:
        """Yield responses as they end. Closing the generator abandons the others."""

    async def join_route(self, workers: Sequence[rollout_pb2.Membership]) -> None: ...

    async def receive_weights(self, version: int) -> None:
        """Running samples go on as if the new weights had read their text. On failure they fail."""

    async def sleep(self) -> None:
        """Only while idle. It wakes by itself, as far as each later call needs."""

    def close(self) -> None: ...
