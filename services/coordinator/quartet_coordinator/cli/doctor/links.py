"""What `quartet doctor` checks of the services that a config names. It takes no lease."""

import asyncio
from pathlib import Path

import grpc

from quartet.errors import QuartetError
from quartet.functions import FunctionFile, differing_imports
from quartet.pretrained import tokenizer_digest
from quartet.remote_code import is_trusted
from quartet.rpc.credentials import CERTS_VARIABLE, TOKEN_VARIABLE, Credentials
from quartet.rpc.info import versions
from quartet.rpc.peer import Peer, ServiceError
from quartet.url_secrets import hide_secrets
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.cli.checklist import Checklist, CheckWarning
from quartet_coordinator.cluster import addresses
from quartet_coordinator.cluster.launchers.launcher import functions_of
from quartet_coordinator.cluster.supervisor import check_fits_role, check_shared_folder
from quartet_coordinator.scoring.scorers import custom_backend
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.roles import training_roles


class _Link:
    def __init__(self, peer: Peer, config: Config) -> None:
        self._peer, self._config = peer, config
        self._about = DescribeResponse()

    async def check(self, checklist: Checklist) -> None:
        peer, config = self._peer, self._config
        name = f"{peer.role} at {peer.address}"
        if not (
            await checklist.check(f"{name}, reachability", peer.connect(0))
            and await checklist.check(f"{name}, credentials", self._credentials())
            and await checklist.check(f"{name}, protocol", self._protocol())
        ):
            return
        await checklist.check(f"{name}, versions", self._versions())
        await checklist.check(f"{name}, readiness", self._readiness())
        await checklist.check(f"{name}, tokenizer", self._tokenizer())
        if addresses.PROGRAMS[peer.role] == "trainer":
            folder = Path(config.run.dir)
            nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
            await checklist.check(f"{name}, run folder", self._shares_folder(nearest))
        if peer.role == "rollout" and (trainer := config.services.trainer):
            await checklist.check(f"{name}, link to the trainer", self._reaches(trainer))

    async def _credentials(self) -> None:
        try:
            self._about = await self._peer.describe()
        except ServiceError as error:
            if error.code is grpc.StatusCode.UNAUTHENTICATED:
                raise QuartetError(
                    f"it has another token; give both the same {CERTS_VARIABLE} or {TOKEN_VARIABLE}"
                ) from error
            if error.code is grpc.StatusCode.UNIMPLEMENTED:
                raise QuartetError(
                    "it is not Quartet's; your own goes under [[rewards]]"
                ) from error
            raise

    async def _protocol(self) -> str:
        check_fits_role(self._peer, self._about)
        return f"version {self._about.protocol_version}"

    async def _versions(self) -> str:
        theirs, ours = self._about.versions, versions()
        listed = ", ".join(f"{name} {version}" for name, version in sorted(theirs.items()))
        if any(theirs.get(name) != ours[name] for name in ("quartet-rlhf", "transformers")):
            raise CheckWarning(f"{listed}, unlike this host; install the same versions on both")
        return ", ".join([listed, *(gpu.name for gpu in self._about.gpus)])

    async def _readiness(self) -> None:
        about = self._about
        for file in map(FunctionFile.read, functions_of(self._peer.role, self._config)):
            ours, key = file.message, (file.name, file.sha256)
            theirs = next((f for f in about.functions if (f.name, f.sha256) == key), None)
            if theirs is None:
                raise QuartetError(
                    f"it lacks this {file.path.name}; copy the file there, and start the service "
                    f"with --function {file.path.name}:{file.name}"
                )
            if paths := differing_imports(ours, theirs):
                raise QuartetError(
                    f"it has another version of {', '.join(paths)}; copy yours there and restart"
                )
        if about.runs and about.role != "reward":
            raise CheckWarning(f"it is in use by the run {about.runs[0]!r}")

    async def _tokenizer(self) -> str:
        model = self._config.model.name
        ours = await asyncio.to_thread(tokenizer_digest, model)
        if Path(model).is_dir():
            return "a host without this very folder is sent it"
        try:
            theirs = await self._peer.examine(tokenizer=model, trust_remote_code=is_trusted())
        except ServiceError as error:
            raise QuartetError(f"{error}; that host must be able to load it too") from error
        if theirs != ours:
            raise QuartetError(
                f"its {model} has another vocabulary; run `hf download {model}` on both hosts"
            )
        return "the same as here"

    async def _shares_folder(self, folder: Path) -> None:
        try:
            await check_shared_folder(self._peer, folder)
        except OSError as error:
            raise QuartetError(f"cannot write to {folder}; choose another run.dir") from error

    async def _reaches(self, trainer: str) -> None:
        await self._peer.examine(address=trainer)


async def _custom(reward: RewardConfig) -> str:
    backend = custom_backend(reward)
    try:
        await backend.connect(0)
    finally:
        await backend.close()
    return "`quartet check-reward` tests its answers"


async def check_links(checklist: Checklist, config: Config) -> None:
    services: list[tuple[str, str]] = []

    async def find(role: str, address: str) -> str:
        addresses.check_addresses(config, training_roles(config))
        replicas = await addresses.replicas_at(role, address, 0)
        services.extend((role, replica) for replica in replicas)
        return ", ".join(replicas)

    for role, address in addresses.given_addresses(config.services, training_roles(config)):
        await checklist.check(f"services.{role}", find(role, address))
    for role, address in services:
        async with Peer(role, address, Credentials.from_environment()) as peer:
            await _Link(peer, config).check(checklist)
    for reward in filter(lambda reward: reward.is_custom, config.scorers):
        subject = hide_secrets(f"reward at {reward.address or reward.url}")
        await checklist.check(subject, _custom(reward))
