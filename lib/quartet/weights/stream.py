"""Buckets over gRPC, from rank 0: between any devices, and encrypted wherever calls are."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait

import grpc
import numpy as np
import torch
from torch import Tensor

from quartet.batch import byte_chunks
from quartet.errors import QuartetError
from quartet.rpc.rendezvous import Rendezvous
from quartet.v1 import rendezvous_pb2, types_pb2
from quartet.v1.rendezvous_pb2_grpc import RendezvousServiceStub
from quartet.weights.link import SLOTS
from quartet.weights.rendezvous_store import RendezvousStore, route_credentials, route_options


class Sender:
    def __init__(
        self, rendezvous: RendezvousStore, server: Rendezvous, route: types_pb2.Route, capacity: int
    ) -> None:
        self._rendezvous, self._server, self._route = rendezvous, server, route
        self._slots = torch.zeros((SLOTS, capacity), dtype=torch.uint8)

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        sending: Future[None] = Future()
        sending.set_result(None)
        for position, size in enumerate(sizes):
            bucket = self._slots[position % SLOTS, :size]
            yield bucket
            self._finish(sending)
            pieces = byte_chunks(bucket.numpy())
            push = self._server.push(self._route.id, self._route.receivers, pieces)
            sending = asyncio.run_coroutine_threadsafe(push, self._server.loop)
        self._finish(sending)

    def _finish(self, sending: Future[None]) -> None:
        try:
            self._rendezvous.wait(lambda: wait([sending], 0.05).done, "a replica")
            sending.result()
        finally:
            sending.cancel()

    def close(self) -> None:
        """Does nothing, since the calls end when the rendezvous store closes."""


class Receiver:
    """gRPC reads ahead while a bucket is being loaded, so one slot is enough."""

    def __init__(self, route: types_pb2.Route, capacity: int) -> None:
        credentials = route_credentials(route)
        self._slot = np.empty(capacity, np.uint8)
        self._channel = credentials.dial(grpc, route.rendezvous, route_options(route))
        self._pieces = RendezvousServiceStub(self._channel).PullWeights(
            rendezvous_pb2.PullWeightsRequest(route_id=route.id), metadata=credentials.metadata
        )
        self._next_piece()

    def _next_piece(self) -> bytes:
        try:
            return bytes(next(self._pieces).data)
        except (StopIteration, grpc.RpcError) as error:
            raise QuartetError("the trainer has left the route for weights") from error

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        for size in sizes:
            filled = 0
            while filled < size:
                piece = np.frombuffer(self._next_piece(), np.uint8)
                self._slot[filled : filled + len(piece)] = piece
                filled += len(piece)
            yield torch.from_numpy(self._slot[:size])

    def close(self) -> None:
        self._channel.close()
