"""Calling a live run's coordinator, and `quartet join` and `quartet leave`."""

import json
import socket
from pathlib import Path
from typing import Any

import grpc

from quartet.errors import InputError, QuartetError
from quartet.rpc.credentials import Credentials
from quartet.rpc.network import split_address
from quartet.rpc.peer import Peer
from quartet.v1 import coordinator_pb2 as pb
from quartet.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from quartet_coordinator.console import say
from quartet_coordinator.storage.folder import RunFolder


async def call_run(path: Path, method: str, request: object, timeout: float | None = None) -> Any:
    folder = RunFolder(path)
    if not folder.logs.is_dir():
        raise InputError(f"{path} is not a run folder")
    try:
        control = json.loads(folder.control.read_bytes())
    except (FileNotFoundError, ValueError):
        raise QuartetError(f"{path} is not running") from None
    except OSError as error:
        raise QuartetError(f"only the run's owner can ask it: {error.strerror}") from error
    if control["host"] != socket.gethostname():
        raise QuartetError(f"{path} was started on {control['host']}; ask there")
    async with Peer("coordinator", control["address"], Credentials(control["token"])) as peer:
        call = getattr(CoordinatorServiceStub(peer.channel), method)
        try:
            return await call(request, metadata=peer.metadata, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise InputError(error.details()) from error
            raise QuartetError(f"{path} is not running, or does not answer") from error


async def join(path: Path, role: str, address: str) -> None:
    split_address(address)
    await call_run(path, "Join", pb.JoinRequest(role=role, address=address))
    say(f"{address} has joined, and gets work from the next step.")


async def leave(path: Path, address: str) -> None:
    await call_run(path, "Leave", pb.LeaveRequest(address=address))
    say(f"{address} has finished its work and left.")
