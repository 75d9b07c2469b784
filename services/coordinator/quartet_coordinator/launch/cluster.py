"""A run's services: those at the config's addresses, and the rest started here."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import grpc

from quartet.rpc.peer import Peer, ServiceError
from quartet.rpc.settings import TOKEN_VARIABLE, read_token
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.concurrency import task_group
from quartet_coordinator.config.schema import Config, Reward
from quartet_coordinator.launch.environment import service_command, service_environment
from quartet_coordinator.launch.placement import Placement, shares_gpu, visible_gpus
from quartet_coordinator.launch.process import ServiceProcess
from quartet_coordinator.run.folder import RunFolder

_LEASED = ("trainer", "critic", "rollout")


@dataclass
class Cluster:
    peers: dict[str, list[Peer]] = field(default_factory=dict)  # by role
    custom: dict[Reward, Peer] = field(default_factory=dict)  # users' own scoring services
    crowded: set[Peer] = field(default_factory=set)  # those that share a GPU with another service


def given_addresses(config: Config) -> list[tuple[str, str]]:
    given = config.services.model_dump(exclude_none=True)
    if not ALGORITHMS[config.algorithm].has_critic:
        given.pop("critic", None)
    return [
        (role, address)
        for role, addresses in given.items()
        for address in (addresses if isinstance(addresses, list) else [addresses])
    ]


def _start(
    placement: Placement, name: str, siblings: int, config: Config, folder: RunFolder, token: str
) -> ServiceProcess:
    command = service_command("trainer" if placement.role == "critic" else placement.role)
    if placement.role in ("trainer", "critic"):
        command += ["--ranks", str(placement.ranks), "--root", str(folder.path)]
        command += [f"--function={config.train.loss}"] if config.train.loss else []
    if placement.role == "reward":
        command += [f"--function={reward.function}" for reward in config.rewards if reward.function]
        command += ["--expect-models"] * config.needs_frozen_models
    processes = siblings * placement.ranks
    threads = (
        {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // processes))}
        if processes > 1
        else {}
    )
    environment = service_environment(threads) | {TOKEN_VARIABLE: token}
    if placement.gpus:
        gpus = visible_gpus()
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[gpu] for gpu in placement.gpus)
    return ServiceProcess(name, command, environment, folder.logs / f"{name}.log")


@contextlib.asynccontextmanager
async def start_cluster(
    config: Config, placements: Sequence[Placement], folder: RunFolder
) -> AsyncIterator[Cluster]:
    """The body is interrupted as soon as a service dies. However it ends, no process is left."""
    async with contextlib.AsyncExitStack() as stack:
        token = secrets.token_urlsafe(32)
        processes = []
        roles = [placement.role for placement in placements]
        for index, placement in enumerate(placements):
            role, siblings = placement.role, roles.count(placement.role)
            name = role if siblings == 1 else f"{role}-{roles[:index].count(role)}"
            processes.append(_start(placement, name, siblings, config, folder, token))
            stack.callback(processes[-1].stop)

        cluster = Cluster()
        members: list[tuple[Peer, int | None]] = [
            (Peer(role, address, read_token()), None) for role, address in given_addresses(config)
        ]
        for placement, process in zip(placements, processes, strict=True):
            members.append((Peer(placement.role, await process.address(), token), process.pid))
            if shares_gpu(placement, placements):
                cluster.crowded.add(members[-1][0])
        for peer, _ in members:
            stack.push_async_callback(peer.close)
            cluster.peers.setdefault(peer.role, []).append(peer)
        for reward in config.rewards:
            if reward.address:
                own_token = read_token(reward.token_env) if reward.token_env else ""
                cluster.custom[reward] = Peer(reward.title, reward.address, own_token)
                stack.push_async_callback(cluster.custom[reward].close)
        folder.list_services(
            [{"role": p.role, "address": p.address, "pid": pid} for p, pid in members]
        )

        try:
            async with task_group() as tasks:
                watchers = [tasks.create_task(process.watch()) for process in processes]
                for peer in cluster.custom.values():
                    await peer.connect()
                for peer, _ in members:
                    await peer.connect()
                    if peer.role in _LEASED:
                        await peer.lease(folder.path.name)
                        watchers.append(tasks.create_task(peer.watch_lease()))
                yield cluster
                for watcher in watchers:
                    watcher.cancel()
        except ServiceError as error:
            # A death is the better report, but it breaks calls a moment before it shows.
            await asyncio.sleep(1 if error.code is grpc.StatusCode.UNAVAILABLE else 0.3)
            for process in processes:
                process.check_alive()
            raise
