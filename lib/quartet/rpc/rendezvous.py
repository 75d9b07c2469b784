"""RendezvousService's handlers: tables through which processes find each other, and weight streams.

torch's TCPStore would do for the tables, but it is an open port without credentials.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from quartet.errors import QuartetError
from quartet.v1 import rendezvous_pb2 as pb
from quartet.v1 import rendezvous_pb2_grpc

RANKS_TABLE = "ranks"

_Inbox = asyncio.Queue[Mapping[str, bytes] | None]


@dataclass
class _Table:
    entries: dict[str, bytes] = field(default_factory=dict)
    inboxes: set[_Inbox] = field(default_factory=set)  # A None in an inbox ends that peer's call.
    pull_streams: set[Any] = field(default_factory=set)  # the contexts of PullWeights calls
    closed: asyncio.Event = field(default_factory=asyncio.Event)

    async def take_from(self, requests: AsyncIterator[pb.MeetRequest], sender: _Inbox) -> None:
        try:
            async for request in requests:
                self.entries.update(request.entries)
                for inbox in self.inboxes - {sender}:
                    inbox.put_nowait(request.entries)
        finally:
            sender.put_nowait(None)

    def close(self) -> None:
        self.closed.set()
        for inbox in self.inboxes:
            inbox.put_nowait(None)


class Rendezvous(rendezvous_pb2_grpc.RendezvousServiceServicer):
    def __init__(self, on_rank_lost: Callable[[], None] = lambda: None) -> None:
        self.loop = asyncio.get_running_loop()
        self._on_rank_lost = on_rank_lost
        self._tables: dict[str, _Table] = {}
        # A peer that joins a closed route must not wait for the others.
        self._closed: deque[str] = deque(maxlen=4096)
        self.reset()

    def reset(self) -> None:
        """Forgets all routes, and changes the token so that their peers cannot return."""
        self.token = secrets.token_hex(16)
        self.replace_routes([])

    def replace_routes(self, route_ids: Collection[str]) -> None:
        for name in self._tables.keys() - {RANKS_TABLE, *route_ids}:
            self._close_route(name)
        for name in route_ids:
            self._table(name)

    def _close_route(self, route_id: str) -> None:
        if table := self._tables.pop(route_id, None):
            self._closed.append(route_id)
            table.close()

    def _table(self, name: str) -> _Table:
        if name in self._closed:
            (closed := _Table()).close()
            return closed
        return self._tables.setdefault(name, _Table())

    async def Meet(
        self, request_iterator: AsyncIterator[pb.MeetRequest], context: object
    ) -> AsyncIterator[pb.MeetResponse]:
        requests = aiter(request_iterator)
        name = (await anext(requests, pb.MeetRequest())).table
        table, inbox = self._table(name), _Inbox()
        inbox.put_nowait(None if table.closed.is_set() else dict(table.entries))
        table.inboxes.add(inbox)
        reading = asyncio.create_task(table.take_from(requests, inbox))
        try:
            while (entries := await inbox.get()) is not None:
                yield pb.MeetResponse(entries=entries)
        finally:
            reading.cancel()
            table.inboxes.remove(inbox)
            if name == RANKS_TABLE:
                self._on_rank_lost()
            else:
                self._close_route(name)

    async def PullWeights(
        self, request: pb.PullWeightsRequest, context: object
    ) -> AsyncIterator[pb.PullWeightsResponse]:
        table = self._table(request.route_id)
        table.pull_streams.add(context)
        try:
            yield pb.PullWeightsResponse()
            await table.closed.wait()
        finally:
            table.pull_streams.remove(context)

    async def push(self, route_id: str, receivers: int, pieces: Iterable[bytes]) -> None:
        pull_streams = list(self._table(route_id).pull_streams)
        for piece in pieces:
            response = pb.PullWeightsResponse(data=piece)
            writes = (stream.write(response) for stream in pull_streams)
            if await asyncio.gather(*writes, return_exceptions=True) != [None] * receivers:
                raise QuartetError("a replica has left the route for weights")
