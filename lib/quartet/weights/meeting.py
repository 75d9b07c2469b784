"""A table at the trainer's rendezvous, as a torch store."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import grpc
from torch.distributed import HashStore

from quartet.errors import QuartetError
from quartet.rpc.credentials import Credentials, Tls
from quartet.v1 import rendezvous_pb2 as pb
from quartet.v1 import types_pb2
from quartet.v1.rendezvous_pb2_grpc import RendezvousServiceStub
from quartet.weights.link import JOIN_TIMEOUT, TIMEOUT

_POLL_SECONDS = 0.02


class Meeting:
    """A local store that comes to hold whatever any member sets in its own.

    NCCL and gloo thus get one of torch's own stores, and never call back into Python.
    """

    def __init__(
        self,
        address: str,
        table: str,
        credentials: Credentials,
        on_lost: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.store = HashStore()
        self.store.set_timeout(JOIN_TIMEOUT)
        self._address, self._on_lost = address, on_lost
        self._known: set[str] = set()
        self._leaving = threading.Event()
        self._loss = ""
        self._channel = credentials.dial(grpc, address)
        stub = RendezvousServiceStub(self._channel)
        call = stub.Meet(self._requests(table), metadata=credentials.metadata)
        self._reader = threading.Thread(target=self._read, args=[call], daemon=True)
        self._reader.start()

    def _requests(self, table: str) -> Iterator[pb.MeetRequest]:
        yield pb.MeetRequest(table=table)
        last = False
        while not last:
            last = self._leaving.wait(_POLL_SECONDS)
            if self.store.num_keys() == len(self._known):
                continue
            new = set(self.store.list_keys()) - self._known
            self._known.update(new)
            yield pb.MeetRequest(entries={key: self.store.get(key) for key in new})

    def _read(self, call: Any) -> None:
        cause = "it closed the table"
        try:
            for response in call:
                self._known.update(response.entries)
                for key, value in response.entries.items():
                    self.store.set(key, value)
        except grpc.RpcError as error:
            cause = str(error.details())
        if not self._leaving.is_set():
            self._loss = f"no contact with the trainer at {self._address}: {cause}"
            self._leaving.set()
            self._on_lost(self._loss)

    def wait_for_all(self, name: str, member: int, members: int, patience: timedelta) -> None:
        """Unlike the store's own waits, this one ends as soon as the trainer gives up."""
        self.store.set(f"{name}/{member}", "")
        deadline = time.monotonic() + patience.total_seconds()
        for other in range(members):
            while not self.store.check([f"{name}/{other}"]):
                if self._leaving.wait(_POLL_SECONDS):
                    raise QuartetError(self._loss)
                if time.monotonic() > deadline:
                    raise QuartetError(
                        f"no word from {name} {other} in {patience}; can it reach {self._address}?"
                    )

    def close(self) -> None:
        self._leaving.set()
        self._reader.join(JOIN_TIMEOUT.total_seconds())
        self._channel.close()


def route_credentials(route: types_pb2.Route) -> Credentials:
    credentials = Credentials(route.rendezvous_token, Tls.from_environment())
    credentials.check_protects(route.rendezvous)
    return credentials


@contextlib.contextmanager
def meet(route: types_pb2.Route, end: int) -> Iterator[Meeting]:
    """End 0 is the sender. The block starts once all ends have come."""
    meeting = Meeting(route.rendezvous, route.id, route_credentials(route))
    with contextlib.closing(meeting):
        meeting.wait_for_all("end", end, route.receivers + 1, TIMEOUT)
        yield meeting
