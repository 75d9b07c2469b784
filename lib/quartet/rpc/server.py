"""A gRPC server with health checks, reflection and the guard."""

import asyncio
import importlib
import logging
import os
import signal
import threading
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from quartet.rpc.credentials import Credentials
from quartet.rpc.guard import Guard
from quartet.rpc.info import Info, Profile
from quartet.rpc.lease import Leases
from quartet.rpc.model_store import ModelStore
from quartet.rpc.network import join_address, split_address
from quartet.rpc.process import end_frozen_children
from quartet.rpc.rendezvous import Rendezvous
from quartet.rpc.settings import CHANNEL_OPTIONS, DRAIN_SECONDS, MAX_CALLS
from quartet.telemetry.meters import watch_activity, watch_gpus

log = logging.getLogger(__name__)

_Status = health_pb2.HealthCheckResponse


def _register(server: grpc.aio.Server, servicer: object) -> Iterator[str]:
    """Adds the servicer for each generated class that it derives from, and yields their names."""
    for base in type(servicer).__mro__:
        if base.__module__.startswith("quartet.v1."):
            module = importlib.import_module(base.__module__)
            getattr(module, f"add_{base.__name__}_to_server")(servicer, server)
            yield f"quartet.v1.{base.__name__.removesuffix('Servicer')}"


class Server:
    def __init__(self, servicers: Sequence[object], guard: Guard) -> None:
        self._guard = guard
        self._server = grpc.aio.server(
            interceptors=[guard],
            # By default a second server could bind the same port and take half of the calls.
            options=[*CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        self._names = [name for servicer in servicers for name in _register(self._server, servicer)]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self, listen: str, credentials: Credentials) -> str:
        """Returns the address, with the port that it got. It refuses calls until it is ready."""
        port = credentials.listen(self._server, listen)
        await self.set_ready(False)
        await self._server.start()
        return join_address(split_address(listen)[0], port)

    async def set_ready(self, ready: bool) -> None:
        self._guard.ready = ready
        await self.set_health(ready)

    async def set_health(self, ready: bool) -> None:
        for name in ["", *self._names]:
            await self._health.set(name, _Status.SERVING if ready else _Status.NOT_SERVING)

    async def stop(self) -> None:
        await self._server.stop(grace=None)


async def serve(
    options: Namespace,
    profile: Profile,
    service: object,
    leases: Leases,
    rendezvous: Rendezvous | None = None,
    prepare: Callable[[str], Awaitable[None]] | None = None,
) -> None:
    """Serves until SIGTERM or SIGINT. The service is ready once `prepare(address)` returns."""
    credentials = Credentials.from_environment()
    servicers = [service, leases, rendezvous, Info(profile, leases), ModelStore()]
    server = Server(servicers, Guard(credentials.token, leases, rendezvous, options.role))
    address = await server.start(options.listen, credentials)
    log.info("listening on %s%s", address, " with mutual TLS" if credentials.tls else "")
    if options.address_fd is not None:
        os.write(options.address_fd, f"{address}\n".encode())
        os.close(options.address_fd)
    watch_activity()
    watch_gpus(profile.gpus)
    if prepare is not None:
        await prepare(address)
    threading.Thread(target=end_frozen_children, name="children", daemon=True).start()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await server.set_ready(True)
    await stop.wait()
    stop.clear()
    await server.set_health(False)
    log.info("stopping once its runs have let go, or at a second signal")
    ends = [asyncio.create_task(end) for end in (leases.drain(DRAIN_SECONDS), stop.wait())]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await server.stop()
