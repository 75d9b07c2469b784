"""The calling end of a connection to a service."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from quartet.errors import EvictedError, InputError, QuartetError
from quartet.rpc.credentials import Credentials, Tls
from quartet.rpc.settings import LEASE_KEY
from quartet.telemetry.spans import carrier
from quartet.v1 import info_pb2, info_pb2_grpc, lease_pb2, lease_pb2_grpc

_ANSWER_SECONDS = 10
_EXAMINE_SECONDS = 300
_DISTRUST = re.compile("CERTIFICATE_VERIFY|verification|not in peer certificate|_ALERT_", re.I)
# These codes mean that a service has died, is out of reach, or has restarted and forgotten the run.
_LOSSES = {
    getattr(grpc.StatusCode, c) for c in ("UNAVAILABLE", "ABORTED", "NOT_FOUND", "CANCELLED")
}
_DYING_SECONDS = 2


class ServiceError(QuartetError):
    def __init__(self, message: str, code: grpc.StatusCode, peer: "Peer") -> None:
        super().__init__(message)
        self.code, self.peer = code, peer

    async def is_loss(self) -> bool:
        """Returns whether the service is lost. It waits a moment, since a call may break first."""
        if self.code in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.peer.gone.wait(), _DYING_SECONDS)
        return self.peer.gone.is_set() and self.code is not grpc.StatusCode.RESOURCE_EXHAUSTED


class Peer:
    """Holds a channel and the metadata that its calls need. Its errors say who failed."""

    def __init__(
        self,
        role: str,
        address: str,
        credentials: Credentials,
        options: Sequence[tuple[str, object]] = (),
    ) -> None:
        self.role = role
        self.address = address
        self.lease_id = ""
        self.channel: grpc.aio.Channel = credentials.dial(grpc.aio, address, options)
        self._credentials = credentials
        self._lease: Any = None
        self._closed = False
        # A service that comes back gets a new peer, since it has forgotten the run.
        self.gone, self.cause = asyncio.Event(), ""
        self.leaving = False
        self._borrowers = 0

    def __str__(self) -> str:
        return f"the {self.role} service at {self.address}"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        lease = {LEASE_KEY: self.lease_id} if self.lease_id else {}
        return (*self._credentials.metadata, *lease.items(), *carrier().items())

    @contextlib.contextmanager
    def errors(self, *, users_input: bool = False) -> Iterator[None]:
        """With `users_input`, a request that is refused as invalid is a fault in the config."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            code, details = error.code(), error.details()
            if users_input and code is grpc.StatusCode.INVALID_ARGUMENT:
                raise InputError(f"{self.role}: {details}") from error
            if code is grpc.StatusCode.UNAVAILABLE:
                details = f"it has died, is frozen or cannot be reached ({details})"
            if details == "Internal error from Core":
                details = "it ended the call while the request was being sent; its log says why"
            if code in _LOSSES:
                self.fail(f"{self}: {details}")
            raise ServiceError(f"{self}: {details}", code, self) from error
        except (asyncio.CancelledError, grpc.aio.UsageError) as error:
            # Closing a channel cancels its calls.
            task = asyncio.current_task()
            wanted = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
            if wanted or not self._closed:
                raise
            raise self.loss from error

    def fail(self, cause: str) -> None:
        self.cause = self.cause or cause
        self.gone.set()

    @property
    def loss(self) -> ServiceError:
        return ServiceError(self.cause, grpc.StatusCode.UNAVAILABLE, self)

    @property
    def takes_work(self) -> bool:
        return not (self.leaving or self.gone.is_set())

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        self._borrowers += 1
        try:
            yield
        finally:
            self._borrowers -= 1
            if self.leaving:
                self.drain()

    def drain(self) -> None:
        """Stops giving the service work, and marks it as gone once no call is using it."""
        self.leaving = True
        if not self._borrowers:
            self.fail(f"{self} has left")

    async def connect(self, seconds: float, *, ready: bool = True) -> None:
        """Waits until the service is ready. Without `ready` or health checks, any answer does."""
        deadline = time.monotonic() + seconds
        stub: Any = health_pb2_grpc.HealthStub(self.channel)
        while True:
            try:
                health = await stub.Check(health_pb2.HealthCheckRequest(), timeout=_ANSWER_SECONDS)
                if not ready or health.status == health_pb2.HealthCheckResponse.SERVING:
                    return
                obstacle = "is still starting, or is stopping; a trainer waits for all its ranks"
                lasting = False
            except grpc.aio.AioRpcError as error:
                late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                if not late and error.code() is not grpc.StatusCode.UNAVAILABLE:
                    return
                obstacle, lasting = self._diagnose(error.details() or "")
            if lasting or time.monotonic() >= deadline:
                waited = f" (waited {seconds:g} s)" if seconds and not lasting else ""
                code = (
                    grpc.StatusCode.FAILED_PRECONDITION if lasting else grpc.StatusCode.UNAVAILABLE
                )
                raise ServiceError(f"{self} {obstacle}{waited}", code, self)
            await asyncio.sleep(0.2)

    def _diagnose(self, details: str) -> tuple[str, bool]:
        """Returns why a connection failed, and whether waiting is of no use."""
        if "WRONG_VERSION_NUMBER" in details:
            return "does not use TLS, but this caller does", True
        if _DISTRUST.search(details):
            return "and this caller do not trust each other's certificates", True
        if "parsing HTTP/2" in details:
            return "does not speak gRPC; for a reward service over HTTP, give its URL", True
        if "refused" in details:
            return "refuses connections; is it running, and listening on that address?", False
        if re.search("closed|reset|End of TCP", details, re.I):
            if self._credentials.tls:
                return "hangs up; perhaps it uses TLS with another certificate", False
            return "hangs up; perhaps it uses TLS and this caller does not", False
        return f"does not answer; check the name, the route and firewalls ({details:.200})", False

    async def describe(self, seconds: float = _ANSWER_SECONDS * 6) -> info_pb2.DescribeResponse:
        stub, request = info_pb2_grpc.InfoServiceStub(self.channel), info_pb2.DescribeRequest()
        with self.errors():
            return await stub.Describe(request, metadata=self.metadata, timeout=seconds)

    async def examine(self, **subject: Any) -> str:
        stub = info_pb2_grpc.InfoServiceStub(self.channel)
        request = info_pb2.ExamineRequest(**subject)
        with self.errors():
            response = await stub.Examine(request, metadata=self.metadata, timeout=_EXAMINE_SECONDS)
        return response.digest

    async def lease(self, run: str, **claim: Any) -> None:
        """Leases the service until this peer is closed."""
        stub = lease_pb2_grpc.LeaseServiceStub(self.channel)
        request = lease_pb2.AcquireRequest(run=run, **claim)
        self._lease = stub.Acquire(request, metadata=self.metadata)
        with self.errors():
            self.lease_id = (await self._lease.read()).lease_id

    async def watch_lease(self) -> None:
        """Waits, and raises as soon as the service goes away."""
        try:
            with self.errors():
                while await self._lease.read():
                    self.drain()
        except ServiceError as error:
            if error.code is grpc.StatusCode.ABORTED:
                raise EvictedError(str(error)) from error
            self.fail(str(error))
        self.fail(f"{self} ended the lease")
        raise self.loss

    async def close(self) -> None:
        self._closed = True
        self.fail(f"{self} was let go")
        await self.channel.close()


async def check_health(role: str, address: str) -> None:
    """Raises unless the service is ready. It sends any certificate, and needs no token."""
    credentials = Credentials(tls=Tls.from_environment())
    credentials.check_protects(address)
    async with Peer(role, address, credentials) as peer:
        await peer.connect(seconds=0)
