"""A run's services: those at the config's addresses, and the rest from a launcher."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from quartet.errors import InputError, QuartetError
from quartet.rpc.credentials import Credentials
from quartet.rpc.peer import Peer, ServiceError
from quartet.rpc.settings import PROTOCOL_VERSION
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.clients.score_hosts import CustomHost
from quartet_coordinator.clients.scoring import custom_host
from quartet_coordinator.concurrency import task_group, together
from quartet_coordinator.config.schema import Config, Reward
from quartet_coordinator.launch.addresses import PROGRAMS, given_addresses, replicas_at
from quartet_coordinator.launch.launcher import START_SECONDS, Launched, Member
from quartet_coordinator.launch.local import launch_locally
from quartet_coordinator.launch.placement import Placement
from quartet_coordinator.needs import holds_models, scorers_of
from quartet_coordinator.run.folder import RunFolder

_POLL_SECONDS = 0.25


@dataclass
class Cluster:
    described: dict[Peer, DescribeResponse] = field(default_factory=dict)
    custom: dict[Reward, CustomHost] = field(default_factory=dict)  # users' own scoring services

    @property
    def peers(self) -> dict[str, list[Peer]]:
        """By role."""
        roles: dict[str, list[Peer]] = {}
        for peer in self.described:
            roles.setdefault(peer.role, []).append(peer)
        return roles

    def shares_gpu(self, peer: Peer, config: Config) -> bool:
        own = {gpu.uuid for gpu in self.described[peer].gpus}
        return any(
            gpu.uuid in own
            for other, about in self.described.items()
            if other is not peer and (about.role != "reward" or holds_models(config))
            for gpu in about.gpus
        )


def check_fits_role(peer: Peer, about: DescribeResponse) -> None:
    if about.protocol_version != PROTOCOL_VERSION:
        raise QuartetError(
            f"{peer} speaks protocol {about.protocol_version}, not {PROTOCOL_VERSION}; "
            "install the same release on both hosts"
        )
    if about.role != PROGRAMS[peer.role]:
        raise InputError(f"{peer.address} is a {about.role} service; correct services.{peer.role}")


async def check_sees(trainer: Peer, folder: Path) -> None:
    """Or the run would fail at its first checkpoint."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
        try:
            await trainer.examine(file=probe.name)
        except ServiceError as error:
            if error.code is grpc.StatusCode.INVALID_ARGUMENT:
                remedy = "put run.dir on a disk that both hosts mount at the same path"
            elif error.code is grpc.StatusCode.PERMISSION_DENIED:
                remedy = "it is outside the trainer's --root"
            else:
                raise
            raise InputError(f"{trainer} cannot see {folder}; {remedy}") from error


async def _greet(peer: Peer, seconds: float) -> DescribeResponse:
    await peer.connect(seconds)
    about = await peer.describe()
    check_fits_role(peer, about)
    return about


async def _watch(launched: Launched) -> None:
    while True:
        await launched.check_alive()
        await asyncio.sleep(_POLL_SECONDS)


def _launcher(
    config: Config, placements: Sequence[Placement], folder: RunFolder
) -> contextlib.AbstractAsyncContextManager[Launched]:
    if not config.ray.address:
        return launch_locally(config, placements, folder)
    from quartet_coordinator.launch.on_ray import launch_on_ray

    return launch_on_ray(config, folder)


@contextlib.asynccontextmanager
async def start_cluster(
    config: Config, placements: Sequence[Placement], folder: RunFolder
) -> AsyncIterator[Cluster]:
    """The body is interrupted as soon as a service dies. However it ends, no process is left."""
    cluster, wait = Cluster(), config.services.wait
    async with contextlib.AsyncExitStack() as stack:
        given = [
            Member(role, replica, Credentials.from_environment())
            for role, address in given_addresses(config)
            for replica in await replicas_at(role, address, wait)
        ]
        launched = await stack.enter_async_context(_launcher(config, placements, folder))
        members = {
            await stack.enter_async_context(Peer(m.role, m.address, m.credentials)): m
            for m in [*given, *launched.members]
        }
        for reward in filter(lambda reward: reward.is_custom, scorers_of(config)):
            cluster.custom[reward] = custom_host(reward)
            stack.push_async_callback(cluster.custom[reward].close)
        try:
            async with task_group() as tasks:
                watchers = [tasks.create_task(_watch(launched))]
                await together(host.connect(wait) for host in cluster.custom.values())
                abouts = await together(
                    _greet(peer, wait if member in given else START_SECONDS)
                    for peer, member in members.items()
                )
                # A host with several addresses is still one replica.
                distinct = {
                    (p.role, a.instance): (p, a) for p, a in zip(members, abouts, strict=True)
                }
                cluster.described.update(distinct.values())
                for peer in cluster.described:
                    await peer.lease(folder.path.name)
                    watchers.append(tasks.create_task(peer.watch_lease()))
                    if PROGRAMS[peer.role] == "trainer":
                        await check_sees(peer, folder.path)
                folder.list_services(
                    [
                        {"role": peer.role, "address": peer.address, "pid": members[peer].pid}
                        for peer in cluster.described
                    ]
                )
                yield cluster
                for watcher in watchers:
                    watcher.cancel()
        except ServiceError as error:
            # A death is the better report, but it breaks calls a moment before it shows.
            await asyncio.sleep(1 if error.code is grpc.StatusCode.UNAVAILABLE else 0.3)
            await launched.check_alive()
            raise
