"""The Ray launcher. Ray places the processes; data still flows over gRPC and NCCL."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quartet.errors import InputError, QuartetError, summary
from quartet.rpc.credentials import Credentials, Tls
from quartet.rpc.network import split_address
from quartet.telemetry.export import flush_exports
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Config
from quartet_coordinator.launch.addresses import PROGRAMS
from quartet_coordinator.launch.launcher import (
    START_SECONDS,
    Launched,
    Member,
    arguments_of,
    functions_of,
    names_of,
)
from quartet_coordinator.launch.process import ServiceDied
from quartet_coordinator.launch.ray_actor import Keeper, Order
from quartet_coordinator.launch.ray_layout import Layout
from quartet_coordinator.run.folder import RunFolder

_PLACING_SECONDS = 15
_STOP_SECONDS = 10
# Up to four services share a bundle.
_SHARE = 0.25
_PASSED_ON = ("OTEL_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


@dataclass
class _Kept:
    actor: Any
    order: Order
    address: str = ""

    def keep_log(self, data: bytes) -> None:
        with self.order.log_copy.open("ab") as file:
            file.write(data)

    async def poll(self) -> None:
        try:
            log, self.address, death = await self.actor.poll.remote()
        except RayError as error:
            raise ServiceDied(
                f"Ray lost the {self.order.name} service: {summary(error)}"
            ) from error
        self.keep_log(log)
        if death:
            raise ServiceDied(death)

    async def start(self) -> None:
        await self.actor.start.remote(self.order)

    async def listening(self) -> str:
        while not self.address:
            await asyncio.sleep(0.2)
            await self.poll()
        return self.address


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise QuartetError(f"cannot join the Ray cluster at {address}: {summary(error)}") from error
    try:
        yield
    finally:
        # The run's actors and its placement group end with its connection.
        ray.shutdown()


def _reserve(layout: Layout) -> Any:
    group = ray.util.placement_group(list(layout.bundles), strategy="PACK")
    if not group.wait(_PLACING_SECONDS):
        raise InputError(
            f"the Ray cluster is too small: no free nodes hold {layout.bundles}; see `ray status`"
        )
    return group


def _orders(config: Config, layout: Layout, folder: RunFolder) -> Iterator[list[Order]]:
    """For each placement, one for each of its ranks."""
    tls = Tls.from_environment()
    credentials = Credentials(tls=tls).with_new_token() if tls else Credentials.generate()
    passed = {key: value for key, value in os.environ.items() if key.startswith(_PASSED_ON)}
    for placement, name in zip(layout.placements, names_of(layout.placements), strict=True):
        role = placement.role
        functions = functions_of(role, config)
        files = [Path(function.rpartition(":")[0]) for function in functions]
        sources = {p: p.read_bytes() for f in files for p in (f, *f.parent.glob("*.py"))}
        own = {
            key: f"{value}-{role}" for key, value in passed.items() if key == "OTEL_SERVICE_NAME"
        }
        names = [name, *(f"{name}-rank-{rank}" for rank in range(1, placement.ranks))]
        yield [
            Order(
                each,
                PROGRAMS[role],
                arguments_of(role, config),
                passed | own | {"RANK": str(rank), "WORLD_SIZE": str(placement.ranks)},
                credentials,
                functions,
                sources,
                folder.logs / f"{each}.log",
            )
            for rank, each in enumerate(names)
        ]


async def _start(ranks: Sequence[_Kept]) -> str:
    """Rank 0 picks a port, and the others are told it."""
    first = ranks[0]
    host = await first.actor.host.remote()
    for kept in ranks:
        kept.order = replace(kept.order, variables={**kept.order.variables, "MASTER_ADDR": host})
    await first.start()
    _, port = split_address(await first.listening())
    for kept in ranks[1:]:
        kept.order = replace(kept.order, port=port)
        await kept.start()
    return first.address


@contextlib.asynccontextmanager
async def launch_on_ray(config: Config, folder: RunFolder) -> AsyncIterator[Launched]:
    with _connected(str(config.ray.address)):
        layout = Layout.plan(config, ray.cluster_resources(), ray.available_resources())
        group, keeper = _reserve(layout), ray.remote(Keeper)

        def actor(bundle: int) -> Any:
            return keeper.options(
                num_cpus=0,
                num_gpus=_SHARE * layout.bundles[bundle].get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            ).remote()

        services = [
            [_Kept(actor(bundle), order) for bundle, order in zip(seats, orders, strict=True)]
            for seats, orders in zip(layout.seats, _orders(config, layout, folder), strict=True)
        ]
        everyone = [kept for ranks in services for kept in ranks]

        async def check_alive() -> None:
            await together(kept.poll() for kept in everyone)

        try:
            try:
                addresses = await asyncio.wait_for(together(map(_start, services)), START_SECONDS)
            except (RayError, TimeoutError) as error:
                cause = str(error).strip().rpartition("\n")[2] or f"not in {START_SECONDS} s"
                raise QuartetError(
                    f"Ray could not start the services; is Quartet on each node? ({cause})"
                ) from error
            members = [
                Member(placement.role, address, ranks[0].order.credentials)
                for placement, address, ranks in zip(
                    layout.placements, addresses, services, strict=True
                )
            ]
            yield Launched(members, check_alive)
        finally:
            stopping = [(kept, kept.actor.stop.remote()) for kept in everyone]
            flush_exports()
            for kept, rest in stopping:
                with contextlib.suppress(RayError, GetTimeoutError):
                    kept.keep_log(ray.get(rest, timeout=_STOP_SECONDS))
