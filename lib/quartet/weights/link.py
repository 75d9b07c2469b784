"""What a transport provides."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Protocol

from torch import Tensor

TIMEOUT = timedelta(minutes=10)
# For connecting, once all ends are known to be there.
JOIN_TIMEOUT = timedelta(minutes=2)
# While one slot is in transit or being loaded, the other is filled.
SLOTS = 2


class Link(Protocol):
    """One end of a route. Both ends run through the same sizes, in bytes, at the same time."""

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        """At the sender, empty buckets: each is sent when the next is asked for.

        At a receiver, full buckets: each may be overwritten once the next is asked for.
        """

    def close(self) -> None: ...
