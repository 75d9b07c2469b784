"""A gRPC server with health checks, reflection and the guard."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from quartet.errors import InputError
from quartet.rpc.guard import Guard
from quartet.rpc.lease import Lease
from quartet.rpc.rendezvous import Rendezvous
from quartet.rpc.settings import CHANNEL_OPTIONS, read_token
from quartet.v1 import lease_pb2_grpc, rendezvous_pb2_grpc

log = logging.getLogger(__name__)


async def serve(
    listen: str,
    address_fd: int | None,
    names: Sequence[str],
    register: Callable[[grpc.aio.Server], None],
    lease: Lease | None = None,
    rendezvous: Rendezvous | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. `register` adds the services that `names` lists."""
    server = grpc.aio.server(
        interceptors=[Guard(read_token(), lease, rendezvous)],
        # By default a second server could bind the same port and take half of the calls.
        options=[*CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)],
    )
    register(server)
    if lease is not None:
        lease_pb2_grpc.add_LeaseServiceServicer_to_server(lease, server)
        names = [*names, "LeaseService"]
    if rendezvous is not None:
        rendezvous_pb2_grpc.add_RendezvousServiceServicer_to_server(rendezvous, server)
        names = [*names, "RendezvousService"]
    names = [f"quartet.v1.{name}" for name in names]
    checks = health.aio.HealthServicer()
    for name in names:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        address = f"{listen.rpartition(':')[0]}:{server.add_insecure_port(listen)}"
    except RuntimeError as error:
        raise InputError(f"cannot listen on {listen}; is the port in use?") from error

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await server.start()
    log.info("listening on %s", address)
    if address_fd is not None:
        os.write(address_fd, f"{address}\n".encode())
        os.close(address_fd)
    await stop.wait()
    await server.stop(grace=None)
