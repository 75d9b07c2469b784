"""The Ray launcher. Ray places the processes; data still flows over gRPC and NCCL."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from quartet.concurrency import together
from quartet.errors import InputError, QuartetError, summary
from quartet.local_imports import local_sources
from quartet.rpc.credentials import Credentials, Tls
from quartet.rpc.network import split_address
from quartet.telemetry.export import flush_exports
from quartet_coordinator.cluster.addresses import PROGRAMS
from quartet_coordinator.cluster.launchers import launcher
from quartet_coordinator.cluster.launchers.launcher import Handle, Launched
from quartet_coordinator.cluster.launchers.process import START_SECONDS, ServiceDied
from quartet_coordinator.cluster.launchers.ray_actor import LaunchSpec
from quartet_coordinator.cluster.launchers.ray_reservation import Reservation
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.ray_layout import BundlePosition, Layout
from quartet_coordinator.sizing.workload import Workload
from quartet_coordinator.storage.folder import RunFolder

_STOP_SECONDS = 10
_POLL_SECONDS = 0.25
_PASSED_ON = ("OTEL_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


@dataclass
class _RemoteProcess:
    actor: Any
    spec: LaunchSpec
    address: str = ""

    def append_log(self, data: bytes) -> None:
        with self.spec.log_copy.open("ab") as file:
            file.write(data)

    async def poll(self) -> None:
        try:
            log, self.address, death = await self.actor.poll.remote()
        except RayError as error:
            cause = summary(error)
            raise ServiceDied(f"Ray lost the {self.spec.name} service: {cause}") from error
        self.append_log(log)
        if death:
            raise ServiceDied(death)

    async def start(self) -> None:
        await self.actor.start.remote(self.spec)

    async def listening(self) -> str:
        while not self.address:
            await asyncio.sleep(0.2)
            await self.poll()
        return self.address


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Undoes what Ray does to the signal handlers within the block, from Python or from C."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
            # This is how asyncio had it: a system call that the signal meets is restarted.
            signal.siginterrupt(number, False)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    try:
        # Ray's own handler of SIGTERM would exit before the run had saved.
        with _keeping_signal_handlers():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise QuartetError(f"cannot join the Ray cluster at {address}: {summary(error)}") from error
    try:
        yield
    finally:
        # The run's actors and its placement group end with its connection.
        with _keeping_signal_handlers():
            ray.shutdown()


def _launch_specs(
    workload: Workload, placement: Placement, name: str, credentials: Credentials, folder: RunFolder
) -> list[LaunchSpec]:
    """Returns one spec for each rank."""
    role, config = placement.role, workload.config
    functions = launcher.functions_of(role, config)
    variables = {key: value for key, value in os.environ.items() if key.startswith(_PASSED_ON)}
    if "OTEL_SERVICE_NAME" in variables:
        variables["OTEL_SERVICE_NAME"] += f"-{role}"
    files = [Path(function.rpartition(":")[0]) for function in functions]
    sources = {p: p.read_bytes() for f in files for p in f.parent.glob("*.py")}
    for file in files:
        sources |= local_sources(file)
    names = [name, *(f"{name}-rank-{rank}" for rank in range(1, placement.ranks))]
    return [
        LaunchSpec(
            rank_name,
            PROGRAMS[role],
            [*launcher.arguments_of(role, workload), *launcher.gpu_arguments(placement)],
            variables | {"RANK": str(rank), "WORLD_SIZE": str(placement.ranks)},
            credentials,
            functions,
            sources,
            folder.logs / f"{rank_name}.log",
            config.services.silence_of(role),
        )
        for rank, rank_name in enumerate(names)
    ]


@dataclass(eq=False, repr=False)
class _RayService:
    """This is a service on Ray, with one actor for each of its processes."""

    role: str
    _specs: Sequence[LaunchSpec]
    _reservation: Reservation
    _positions: Sequence[BundlePosition]
    owns_reservation: bool = False
    pid: int | None = None

    def __post_init__(self) -> None:
        self.credentials = self._specs[0].credentials
        self._actors: list[Any] = []
        self._ranks: list[_RemoteProcess] = []

    async def _start(self) -> str:
        """Rank 0 picks a port, and the others are told it."""
        # A trainer has a process for each position, and a replica has one for all of them.
        width = len(self._positions) // len(self._specs)
        self._actors = list(map(self._reservation.start_actor, self._positions[::width]))
        # The actors are up before the GPUs are named, so if a bundle moves meanwhile, they fail.
        host, *_ = await asyncio.gather(*(actor.host.remote() for actor in self._actors))
        gpus = await self._reservation.gpus(self._positions)
        self._ranks = []
        for rank, (actor, spec) in enumerate(zip(self._actors, self._specs, strict=True)):
            visible = ",".join(gpus[rank * width : (rank + 1) * width])
            variables = {**spec.variables, "MASTER_ADDR": host, "CUDA_VISIBLE_DEVICES": visible}
            self._ranks.append(_RemoteProcess(actor, replace(spec, variables=variables)))
        first, *others = self._ranks
        await first.start()
        _, port = split_address(await first.listening())
        for process in others:
            process.spec = replace(process.spec, port=port)
            await process.start()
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
            await together(process.poll() for process in self._ranks)
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        stopping = [(process, process.actor.stop.remote()) for process in self._ranks]
        for process, rest in stopping:
            with contextlib.suppress(RayError, TimeoutError):
                process.append_log(await asyncio.wait_for(rest, _STOP_SECONDS))
        for actor in self._actors:
            ray.kill(actor)
        self._actors, self._ranks = [], []

    async def release(self) -> None:
        await self.stop()
        if self.owns_reservation:
            self.owns_reservation = False
            self._reservation.release()


@contextlib.asynccontextmanager
async def launch_on_ray(workload: Workload, folder: RunFolder) -> AsyncIterator[Launched]:
    config, tls = workload.config, Tls.from_environment()
    credentials = Credentials(tls=tls).with_new_token() if tls else Credentials.generate()
    with _connected(str(config.ray.address)):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        layout = Layout.plan(workload, nodes, ray.available_resources())
        if not (reservation := await Reservation.make(layout.bundles)):
            raise InputError(
                f"the Ray cluster is too small: its free nodes cannot hold {layout.describe()}, "
                "each on one node; add nodes, or lower ray.gpus, train.ranks or rollout.replicas"
            )
        placements, handles = layout.placements, []
        names = launcher.names_of(placements)
        for placement, name, positions in zip(placements, names, layout.positions, strict=True):
            specs = _launch_specs(workload, placement, name, credentials, folder)
            handles.append(_RayService(placement.role, specs, reservation, positions))
        replicas = [placement for placement in placements if placement.role == "rollout"]
        numbers = itertools.count(len(replicas))

        async def add_replica() -> Handle | None:
            alone = Layout.of(replicas[:1], config.ray)
            if not (extra := await Reservation.make(alone.bundles)):
                return None
            name = f"rollout-{next(numbers)}"
            specs = _launch_specs(workload, replicas[0], name, credentials, folder)
            handle = _RayService("rollout", specs, extra, alone.positions[0], owns_reservation=True)
            handles.append(handle)
            return handle

        try:
            yield Launched(list(handles), add_replica, config.ray.max_replicas or 0)
        finally:
            flush_exports()
            await together(handle.stop() for handle in handles)
