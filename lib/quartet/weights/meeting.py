"""A route's table at the trainer's rendezvous, as a torch store."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from torch.distributed import HashStore, Store

from quartet.rpc.settings import CLIENT_OPTIONS, bearer
from quartet.v1 import rendezvous_pb2, rendezvous_pb2_grpc, types_pb2
from quartet.weights.link import TIMEOUT

_POLL_SECONDS = 0.01


@contextlib.contextmanager
def meet(route: types_pb2.Route) -> Iterator[Store]:
    """A local store that, within the block, comes to hold whatever any end sets in its own.

    NCCL and gloo thus get one of torch's own stores, and never call back into Python.
    """
    store = HashStore()
    store.set_timeout(TIMEOUT)
    known: set[str] = set()
    leaving = threading.Event()

    with grpc.insecure_channel(route.rendezvous, CLIENT_OPTIONS) as channel:
        stub = rendezvous_pb2_grpc.RendezvousServiceStub(channel)

        def exchange() -> None:
            own = {key: store.get(key) for key in set(store.list_keys()) - known}
            request = rendezvous_pb2.ExchangeRequest(route_id=route.id, entries=own, known=known)
            response = stub.Exchange(request, metadata=bearer(route.rendezvous_token), timeout=60)
            for key, value in response.entries.items():
                store.set(key, value)  # type: ignore[arg-type]
            known.update(own, response.entries)

        def relay() -> None:
            while not leaving.wait(_POLL_SECONDS):
                exchange()
            exchange()

        exchange()
        with ThreadPoolExecutor(1) as thread:
            relaying = thread.submit(relay)
            try:
                yield store
            finally:
                leaving.set()
                relaying.result()
