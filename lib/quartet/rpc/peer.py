"""The calling end of a connection to a service."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from quartet.errors import InputError, QuartetError
from quartet.rpc.settings import CLIENT_OPTIONS, LEASE_KEY, bearer
from quartet.v1 import lease_pb2, lease_pb2_grpc

CONNECT_SECONDS = 60


class ServiceError(QuartetError):
    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message)
        self.code = code


class Peer:
    """A channel, the metadata that its calls need, and errors that say who failed."""

    def __init__(self, role: str, address: str, token: str) -> None:
        self.role = role
        self.address = address
        self.metadata = bearer(token)
        self.channel = grpc.aio.insecure_channel(address, CLIENT_OPTIONS)
        self._lease: Any = None

    def __str__(self) -> str:
        return f"the {self.role} service at {self.address}"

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
            raise ServiceError(f"{self}: {details}", code) from error

    async def connect(self) -> None:
        try:
            await asyncio.wait_for(self.channel.channel_ready(), CONNECT_SECONDS)
        except TimeoutError:
            message = f"{self} did not answer within {CONNECT_SECONDS} s; is it running?"
            raise ServiceError(message, grpc.StatusCode.UNAVAILABLE) from None

    async def lease(self, run: str) -> None:
        """Hold the service until this peer is closed."""
        stub = lease_pb2_grpc.LeaseServiceStub(self.channel)
        self._lease = stub.Acquire(lease_pb2.AcquireRequest(run=run), metadata=self.metadata)
        with self.errors():
            granted = await self._lease.read()
        self.metadata = (*self.metadata, (LEASE_KEY, granted.lease_id))

    async def watch_lease(self) -> None:
        """Wait, and raise as soon as the service goes away."""
        with self.errors():
            await self._lease.read()
        raise ServiceError(f"{self} ended the lease", grpc.StatusCode.UNAVAILABLE)

    async def close(self) -> None:
        await self.channel.close()
