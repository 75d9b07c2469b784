"""InfoService's handlers."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from quartet.errors import ForbiddenError, InputError
from quartet.gpus import driver_version, read_gpus
from quartet.host_memory import host_memory
from quartet.rpc.lease import Leases
from quartet.rpc.peer import ServiceError, check_health
from quartet.rpc.settings import PROTOCOL_VERSION
from quartet.telemetry.activity import activity
from quartet.v1 import info_pb2 as pb
from quartet.v1 import info_pb2_grpc, types_pb2

_PACKAGES = ("quartet-rlhf", "transformers", "torch", "deepspeed", "vllm")


@dataclass(frozen=True)
class Profile:
    """Describes what a service was started as."""

    role: str
    gpus: Sequence[str] = ()
    functions: Sequence[types_pb2.Function] = ()
    root: Path | None = None
    ranks: Sequence[types_pb2.Device] = ()  # This is filled once all ranks have connected.


def versions() -> dict[str, str]:
    installed = {"driver": driver_version()} if driver_version() else {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[package] = metadata.version(package)
    return installed


def check_under_root(path: str, root: Path | None) -> None:
    if not (root and Path(path).is_absolute() and Path(path).resolve().is_relative_to(root)):
        raise ForbiddenError(f"{path} is not under the trainer's --root, {root}")


class Info(info_pb2_grpc.InfoServiceServicer):
    def __init__(self, profile: Profile, leases: Leases) -> None:
        self._profile = profile
        self._leases = leases
        self._instance = secrets.token_hex(8)
        self._versions = versions()

    async def Describe(self, request: pb.DescribeRequest, context: object) -> pb.DescribeResponse:
        return pb.DescribeResponse(
            protocol_version=PROTOCOL_VERSION,
            versions=self._versions,
            role=self._profile.role,
            instance=self._instance,
            gpus=await asyncio.to_thread(read_gpus, self._profile.gpus),
            runs=[request.run for request in self._leases.runs.values()],
            functions=self._profile.functions,
            activity=activity.read(),
            ranks=self._profile.ranks,
            host_memory=host_memory().total,
        )

    async def Examine(self, request: pb.ExamineRequest, context: object) -> pb.ExamineResponse:
        if request.HasField("tokenizer"):
            return pb.ExamineResponse(digest=await asyncio.to_thread(_digest, request))
        if request.HasField("file"):
            check_under_root(request.file, self._profile.root)
            if not await asyncio.to_thread(Path(request.file).exists):
                raise InputError(f"its host has no {request.file}")
            return pb.ExamineResponse()
        try:
            await check_health("Quartet", request.address)
        except ServiceError as error:
            raise InputError(f"from there, {error}") from error
        return pb.ExamineResponse()


def _digest(request: pb.ExamineRequest) -> str:
    from quartet.pretrained import admit_code, tokenizer_digest

    admit_code(request.tokenizer, request.trust_remote_code)
    return tokenizer_digest(request.tokenizer)
