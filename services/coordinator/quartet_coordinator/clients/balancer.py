"""Choosing among replicas."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Balancer(Generic[T]):
    """Gives work to the replica with the least outstanding."""

    def __init__(self, replicas: Sequence[T]) -> None:
        self.replicas = replicas
        self._outstanding = [0] * len(replicas)

    def assign(self, work: int) -> int:
        index = self._outstanding.index(min(self._outstanding))
        self._outstanding[index] += work
        return index

    def finish(self, index: int, work: int) -> None:
        self._outstanding[index] -= work

    @contextlib.contextmanager
    def lend(self, work: int) -> Iterator[T]:
        index = self.assign(work)
        try:
            yield self.replicas[index]
        finally:
            self.finish(index, work)
