"""What a transport provides, and where the ends of a route meet."""

import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Protocol

from torch import Tensor
from torch.distributed import PrefixStore, Store, TCPStore

TIMEOUT = timedelta(minutes=10)
# While one slot is in transit or being loaded, the other is filled.
SLOTS = 2


class Link(Protocol):
    """One end of a route. Both ends run through the same sizes, in bytes, at the same time."""

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        """At the sender, empty buckets: each is sent when the next is asked for.

        At a receiver, full buckets: each may be overwritten once the next is asked for.
        """

    def close(self) -> None: ...


def host_rendezvous(listener: socket.socket) -> Store:
    """A trainer's key-value store. It holds metadata only, as JSON or plain bytes.

    It takes over a bound socket, since by itself it would listen on every interface.
    """
    host, port = listener.getsockname()[:2]
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def meet(rendezvous: str, prefix: str) -> Store:
    host, _, port = rendezvous.rpartition(":")
    return PrefixStore(prefix, TCPStore(host, int(port), timeout=TIMEOUT))
