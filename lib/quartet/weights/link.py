"""The interface of a transport."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Protocol

from torch import Tensor

TIMEOUT = timedelta(minutes=10)
# This limits connecting, once all peers are known to be there.
JOIN_TIMEOUT = timedelta(minutes=2)
# While one slot is in transit or being loaded, the other is filled.
SLOTS = 2


class Link(Protocol):
    """Moves one peer's buckets. All peers of a route go through the same byte sizes together."""

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        """Yields empty buckets at the sender, and sends each when the next is asked for.

        At a receiver it yields full buckets, which may be overwritten once the next is asked for.
        """

    def close(self) -> None: ...
