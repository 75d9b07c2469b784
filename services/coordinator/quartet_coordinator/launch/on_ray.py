"""The Ray launcher. Ray places the processes; data still flows over gRPC and NCCL."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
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
    Handle,
    Launched,
    ServiceDied,
    arguments_of,
    functions_of,
    gpu_arguments,
    names_of,
)
from quartet_coordinator.launch.placement import Placement
from quartet_coordinator.launch.ray_actor import Keeper, Order
from quartet_coordinator.launch.ray_layout import Layout
from quartet_coordinator.run.folder import RunFolder
from quartet_coordinator.sizing.demand import Demand

_PLACING_SECONDS = 15
_STOP_SECONDS = 10
_POLL_SECONDS = 0.25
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


async def _reserve(bundles: Sequence[dict[str, float]]) -> tuple[Any, list[int]] | None:
    """The group, and which of its bundles to take for each: those alike lie in order of node."""
    group = ray.util.placement_group(list(bundles), strategy="PACK")
    if not await asyncio.to_thread(group.wait, _PLACING_SECONDS):
        ray.util.remove_placement_group(group)
        return None
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    left = sorted(range(len(bundles)), key=nodes.__getitem__)
    return group, [left.pop([bundles[index] for index in left].index(own)) for own in bundles]


def _orders(
    config: Config, placement: Placement, name: str, credentials: Credentials, folder: RunFolder
) -> list[Order]:
    """One for each rank."""
    role, functions = placement.role, functions_of(placement.role, config)
    variables = {key: value for key, value in os.environ.items() if key.startswith(_PASSED_ON)}
    if "OTEL_SERVICE_NAME" in variables:
        variables["OTEL_SERVICE_NAME"] += f"-{role}"
    files = [Path(function.rpartition(":")[0]) for function in functions]
    sources = {p: p.read_bytes() for f in files for p in (f, *f.parent.glob("*.py"))}
    names = [name, *(f"{name}-rank-{rank}" for rank in range(1, placement.ranks))]
    return [
        Order(
            each,
            PROGRAMS[role],
            [*arguments_of(role, config), *gpu_arguments(placement)],
            variables | {"RANK": str(rank), "WORLD_SIZE": str(placement.ranks)},
            credentials,
            functions,
            sources,
            folder.logs / f"{each}.log",
            config.services.silence_of(role),
        )
        for rank, each in enumerate(names)
    ]


class _Actors:
    """A service as an actor in each of its bundles. Ray puts a lost node's bundles on another."""

    pid: int | None = None

    def __init__(
        self,
        role: str,
        orders: Sequence[Order],
        group: Any,
        seats: Sequence[int],
        *,
        owns: bool = False,
    ) -> None:
        self.role, self.credentials = role, orders[0].credentials
        self._orders, self._group, self._seats, self._owns = orders, group, seats, owns
        self._actors: list[Any] = []
        self._ranks: list[_Kept] = []

    def _actor(self, bundle: int) -> Any:
        options = {
            "num_cpus": 0,
            "num_gpus": _SHARE * self._group.bundle_specs[bundle].get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, bundle),
        }
        return ray.remote(Keeper).options(**options).remote()

    async def _start(self) -> str:
        """Rank 0 picks a port, and the others are told it."""
        actors = self._actors = list(map(self._actor, self._seats))
        host = await actors[0].host.remote()
        variables = {"MASTER_ADDR": host}
        if len(actors) > len(self._orders):
            # One process on several GPUs, which the other actors only hold for it.
            if {await actor.host.remote() for actor in actors} != {host}:
                raise InputError(f"a {self.role} replica needs {len(actors)} free GPUs on one node")
            gpus = [gpu for actor in actors for gpu in await actor.gpus.remote()]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        first, *others = self._ranks = [
            _Kept(actor, replace(order, variables={**order.variables, **variables}))
            for actor, order in zip(actors, self._orders, strict=False)
        ]
        await first.start()
        _, port = split_address(await first.listening())
        for kept in others:
            kept.order = replace(kept.order, port=port)
            await kept.start()
        return first.address

    async def start(self) -> str:
        try:
            return await asyncio.wait_for(self._start(), START_SECONDS)
        except (RayError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2] or f"not in {START_SECONDS} s"
            raise ServiceDied(
                f"Ray could not start the {self.role} service; is Quartet on each node? ({cause})"
            ) from error

    async def watch(self) -> None:
        while True:
            await together(kept.poll() for kept in self._ranks)
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        stopping = [(kept, kept.actor.stop.remote()) for kept in self._ranks]
        for kept, rest in stopping:
            with contextlib.suppress(RayError, TimeoutError):
                kept.keep_log(await asyncio.wait_for(rest, _STOP_SECONDS))
        for actor in self._actors:
            ray.kill(actor)
        self._actors, self._ranks = [], []

    async def release(self) -> None:
        await self.stop()
        if self._owns:
            self._owns = False
            ray.util.remove_placement_group(self._group)


@contextlib.asynccontextmanager
async def launch_on_ray(demand: Demand, folder: RunFolder) -> AsyncIterator[Launched]:
    config, tls = demand.config, Tls.from_environment()
    credentials = Credentials(tls=tls).with_new_token() if tls else Credentials.generate()
    with _connected(str(config.ray.address)):
        layout = Layout.plan(demand, ray.cluster_resources(), ray.available_resources())
        if not (reserved := await _reserve(layout.bundles)):
            raise InputError(f"the Ray cluster is too small: no free nodes hold {layout.bundles}")
        (group, taken), placements = reserved, layout.placements
        handles = [
            _Actors(
                own.role,
                _orders(config, own, name, credentials, folder),
                group,
                [taken[s] for s in seats],
            )
            for own, name, seats in zip(placements, names_of(placements), layout.seats, strict=True)
        ]
        numbers = itertools.count(sum(own.role == "rollout" for own in placements))

        async def add_replica() -> Handle | None:
            like = [own.role for own in placements].index("rollout")
            if not (further := await _reserve([layout.bundles[s] for s in layout.seats[like]])):
                return None
            orders = _orders(
                config, placements[like], f"rollout-{next(numbers)}", credentials, folder
            )
            handles.append(_Actors("rollout", orders, *further, owns=True))
            return handles[-1]

        try:
            yield Launched(list(handles), add_replica)
        finally:
            flush_exports()
            await together(handle.stop() for handle in handles)
