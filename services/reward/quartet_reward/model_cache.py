"""Scorers and models, loaded once for all the runs that use them."""

import hashlib
from collections.abc import Callable, Container, Iterator
from typing import Generic, TypeVar

from google.protobuf.message import Message

from quartet.errors import NotLoadedError

T = TypeVar("T")

NO_LEASE = ""


class ModelCache(Generic[T]):
    """Keeps each model or scorer under a hash of the request that loaded it."""

    def __init__(self) -> None:
        self._items: dict[str, tuple[T, set[str]]] = {}

    def load(self, request: Message, lease: str, loader: Callable[[], T]) -> str:
        key = hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()[:16]
        if key not in self._items:
            self._items[key] = loader(), set()
        self._items[key][1].add(lease)
        return key

    def __getitem__(self, key: str) -> T:
        if key not in self._items:
            raise NotLoadedError(f"nothing is loaded as {key!r:.40}; was the service restarted?")
        return self._items[key][0]

    def __iter__(self) -> Iterator[T]:
        return (item for item, _ in self._items.values())

    def keep_for(self, leases: Container[str]) -> int:
        """Drops what none of the leases uses, and returns the count. Unleased items always stay."""
        unused = [
            key
            for key, (_, users) in self._items.items()
            if NO_LEASE not in users and not any(user in leases for user in users)
        ]
        for key in unused:
            del self._items[key]
        return len(unused)
