"""A table at the trainer's rendezvous, as a torch store."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import grpc
from torch.distributed import HashStore

from quartet.errors import DamagedError, QuartetError
from quartet.rpc.credentials import Credentials, Tls
from quartet.rpc.settings import silence_options
from quartet.v1 import rendezvous_pb2 as pb
from quartet.v1 import types_pb2
from quartet.v1.rendezvous_pb2_grpc import RendezvousServiceStub
from quartet.weights.link import JOIN_TIMEOUT, TIMEOUT
from quartet.weights.manifest import REFUSED

T = TypeVar("T")

_POLL_SECONDS = 0.02


class RendezvousStore:
    """Keeps a local store in sync with whatever any peer sets in its store.

    NCCL and gloo thus get one of torch's own stores, and never call back into Python.
    The trainer closes the table when a peer leaves it, so all peers learn of that.
    """

    def __init__(
        self,
        address: str,
        table: str,
        credentials: Credentials,
        options: Sequence[tuple[str, object]] = (),
        on_lost: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.store = HashStore()
        self.store.set_timeout(JOIN_TIMEOUT)
        self._address, self._on_lost = address, on_lost
        self._known: set[str] = set()
        self._leaving = threading.Event()
        self._loss: QuartetError = DamagedError(f"{REFUSED}: a peer has left the route for weights")
        self._pause: float | None = _POLL_SECONDS
        self._channel = credentials.dial(grpc, address, options)
        stub = RendezvousServiceStub(self._channel)
        call = stub.Meet(self._requests(table), metadata=credentials.metadata)
        threading.Thread(target=self._read, args=[call], daemon=True).start()

    def _requests(self, table: str) -> Iterator[pb.MeetRequest]:
        yield pb.MeetRequest(table=table)
        while not self._leaving.is_set():
            pause = self._pause
            if self.store.num_keys() != len(self._known):
                new = set(self.store.list_keys()) - self._known
                self._known.update(new)
                yield pb.MeetRequest(entries={key: self.store.get(key) for key in new})
            self._leaving.wait(pause)

    def _read(self, call: Any) -> None:
        try:
            for response in call:
                self._known.update(response.entries)
                for key, value in response.entries.items():
                    self.store.set(key, value)
        except grpc.RpcError as error:
            self._loss = QuartetError(
                f"no contact with the trainer at {self._address}: {error.details()}"
            )
        if not self._leaving.is_set():
            self._leaving.set()
            self._on_lost(str(self._loss))

    def wait(
        self, done: Callable[[], object], what: str, timeout: timedelta = TIMEOUT, pause: float = 0
    ) -> None:
        """Waits until `done()`. Unlike torch's waits, it raises as soon as any peer has gone."""
        deadline = time.monotonic() + timeout.total_seconds()
        while not done():
            if self._leaving.is_set() and not done():
                raise self._loss
            if time.monotonic() > deadline:
                raise DamagedError(f"no word from {what} in {timeout}")
            time.sleep(pause)

    def wait_for_all(self, name: str, peer: int, peers: int, timeout: timedelta) -> None:
        self.store.set(f"{name}/{peer}", "")
        keys = [f"{name}/{other}" for other in range(peers)]
        what = f"some {name} that is to meet at {self._address}"
        self.wait(lambda: self.store.check(keys), what, timeout, _POLL_SECONDS)

    def get(self, key: str) -> bytes:
        self.wait(lambda: self.store.check([key]), "the sender", pause=_POLL_SECONDS)
        return self.store.get(key)

    def run(self, connect: Callable[[], T]) -> T:
        """Runs `connect` on a thread that is abandoned if a peer leaves, as torch would hang."""
        outcome: futures.Future[T] = futures.Future()

        def work() -> None:
            try:
                outcome.set_result(connect())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        self.wait(lambda: futures.wait([outcome], _POLL_SECONDS).done, "a peer", JOIN_TIMEOUT)
        return outcome.result()

    def settle(self) -> None:
        """Stops sending keys. From here on, the store only notices when a peer has gone."""
        self._pause = None

    def close(self) -> None:
        self._leaving.set()
        self._channel.close()


def route_credentials(route: types_pb2.Route) -> Credentials:
    credentials = Credentials(route.rendezvous_token, Tls.from_environment())
    credentials.check_protects(route.rendezvous)
    return credentials


def route_options(route: types_pb2.Route) -> list[tuple[str, int]]:
    return silence_options(route.silence) if route.silence > 0 else []


@contextlib.contextmanager
def connect_peers(route: types_pb2.Route, peer: int) -> Iterator[RendezvousStore]:
    """Waits for all peers before and after the block that links them. Peer 0 is the sender."""
    rendezvous = RendezvousStore(
        route.rendezvous, route.id, route_credentials(route), route_options(route)
    )
    try:
        rendezvous.wait_for_all("end", peer, route.receivers + 1, TIMEOUT)
        yield rendezvous
        rendezvous.wait_for_all("linked end", peer, route.receivers + 1, JOIN_TIMEOUT)
    except BaseException:
        rendezvous.close()
        raise
    rendezvous.settle()
