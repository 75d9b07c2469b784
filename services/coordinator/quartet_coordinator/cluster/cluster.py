"""A run's services: those at the config's addresses, and the rest from a launcher."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from quartet.concurrency import task_group, together, until
from quartet.errors import InputError, QuartetError
from quartet.rpc.credentials import Credentials
from quartet.rpc.network import is_loopback, split_address
from quartet.rpc.peer import Peer
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.cluster.addresses import PROGRAMS, given_addresses, is_remote, replicas_at
from quartet_coordinator.cluster.launchers.launcher import Handle, Launched
from quartet_coordinator.cluster.launchers.local import launch_locally
from quartet_coordinator.cluster.supervisor import Loader, Service
from quartet_coordinator.settings.deployment import ROLES, ServicesConfig
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.roles import Roles
from quartet_coordinator.sizing.workload import Workload
from quartet_coordinator.storage.folder import RunFolder

_DNS_SECONDS = 3


@dataclass(eq=False, repr=False)
class Cluster:
    """It holds a run's services, each with a task that supervises it."""

    settings: ServicesConfig
    priority: int
    folder: RunFolder
    launched: Launched
    _tasks: asyncio.TaskGroup
    services: list[Service] = field(default_factory=list)
    started: bool = False
    role_failures: dict[str, str] = field(default_factory=dict)  # why a role has no service left
    _watchers: list[asyncio.Task[None]] = field(default_factory=list)
    _loaders: list[tuple[str, Loader]] = field(default_factory=list)

    def in_role(self, role: str) -> list[Service]:
        """Returns the role's services, including those that are lost but may return."""
        members = (s for s in self.services if s.role == role)
        return [s for s in members if not (s.is_alias or s.removal_reason)]

    def size(self, role: str) -> int:
        """Counts the role's services, including lost ones."""
        return sum(service.role == role and not service.is_alias for service in self.services)

    def check_patience(self, role: str, since: float) -> float:
        """Raises if the role has no service left, or has had none to answer for too long."""
        if not (services := self.in_role(role)):
            raise QuartetError(self.role_failures.get(role, f"no {role} is left"))
        if any(service.peer or service.handle for service in services):
            return time.monotonic()
        if time.monotonic() - since > (patience := self.settings.patience):
            raise QuartetError(
                f"no {role} service has answered for {patience:g} s, at "
                f"{', '.join(s.address for s in services)}; start one, and run this again"
            )
        return since

    def peers(self, role: str) -> list[Peer]:
        return [s.peer for s in self.services if s.role == role and s.peer]

    def about(self, peer: Peer) -> DescribeResponse:
        if about := next((s.about for s in self.services if s.peer is peer), None):
            return about
        raise peer.loss

    def has_leased_earlier_roles(self, role: str) -> bool:
        earlier = ROLES[: min(2, ROLES.index(role))]
        return all(service.peer for other in earlier for service in self.in_role(other))

    def add(self, role: str, address: str = "", handle: Handle | None = None) -> Service:
        async def supervise() -> None:
            await service.supervise()
            self._write_service_list()
            if handle:
                await handle.release()

        self.services.append(service := Service(self, role, address, handle))
        service.task = self._tasks.create_task(supervise())
        return service

    async def remove(self, service: Service) -> None:
        """Removes a service once it has finished its work."""
        service.ask_to_leave()
        await asyncio.wait([service.task] if service.task else [])
        if service in self.services:
            self.services.remove(service)
        if service.handle:
            await service.handle.release()

    def load(self, role: str, loader: Loader) -> None:
        """Runs `loader` on each of the role's services, now and whenever one joins or returns."""
        self._loaders.append((role, loader))
        for service in self.in_role(role):
            service.load(loader)

    def on_leased(self, service: Service) -> None:
        self._write_service_list()
        for role, loader in self._loaders:
            if role == service.role:
                service.load(loader)

    def _write_service_list(self) -> None:
        entries = [
            {"role": s.role, "address": s.address, "pid": s.handle.pid if s.handle else None}
            for s in self.services
            if s.peer
        ]
        # A full disk is reported later, by a write that the run cannot do without.
        with contextlib.suppress(OSError):
            self.folder.list_services(entries)

    def note_progress(self) -> None:
        """Resets the failure counts: the run got further than ever, so this is no crash loop."""
        for service in self.services:
            service.note_progress()

    async def join(self, role: str, address: str) -> None:
        if PROGRAMS.get(role) not in ("rollout", "reward") or not self.in_role(role):
            roles = {s.role for s in self.services if PROGRAMS[s.role] != "trainer"}
            allowed = " or ".join(sorted(roles)) or "nothing"
            raise InputError(f"replicas can join this run as {allowed}")
        if any(service.address == address for service in self.in_role(role)):
            raise InputError(f"the run already has {address}")
        Credentials.from_environment().check_protects(address)
        trainer = self.in_role("trainer")[0].address
        if role == "rollout" and is_remote(address) and not is_remote(trainer):
            raise InputError(f"{address} could not reach the trainer, which is at {trainer}")
        try:
            async with Peer(role, address, Credentials.from_environment()) as peer:
                await peer.connect(0)
        except QuartetError as error:
            raise InputError(str(error)) from error
        service = self.add(role, address)
        await until(lambda: service.is_ready or service.removal_reason or service.is_alias)
        if not service.is_ready:
            duplicate = f"the run already has {address}, under another address"
            cause = service.removal_reason or duplicate
            await self.remove(service)
            raise InputError(cause)

    async def leave(self, address: str) -> None:
        leaving = [s for s in self.services if s.address == address and not s.removal_reason]
        if not leaving:
            raise InputError(f"the run has no {address}; `quartet status` lists its services")
        for service in leaving:
            if not any(s.is_ready for s in self.in_role(service.role) if s is not service):
                raise InputError(f"{address} is the run's last {service.role} service")
        await together(map(self.remove, leaving))

    async def _follow_dns(self, role: str, name: str, known: dict[str, Service]) -> None:
        """Keeps a replica at each IP address of `name`. While DNS fails, all of them stay."""
        while True:
            await asyncio.sleep(_DNS_SECONDS)
            with contextlib.suppress(QuartetError):
                addresses = set(await replicas_at(role, name, 0))
                known |= {new: self.add(role, new) for new in sorted(addresses - known.keys())}
                for old in known.keys() - addresses:
                    self._watchers.append(self._tasks.create_task(self.remove(known.pop(old))))

    async def lease_services(self, roles: Roles) -> None:
        """Returns once all services are leased or, after `services.wait`, one in each role is."""
        wait = self.settings.wait
        for handle in self.launched.handles:
            self.add(handle.role, handle=handle)
        for role, name in given_addresses(self.settings, roles):
            addresses = await replicas_at(role, name, wait)
            known = {address: self.add(role, address) for address in addresses}
            if PROGRAMS[role] != "trainer" and not is_loopback(split_address(name)[0]):
                self._watchers.append(self._tasks.create_task(self._follow_dns(role, name, known)))
        deadline = (held_since := time.monotonic()) + wait

        def is_settled(service: Service) -> object:
            is_late = time.monotonic() > deadline and not service.handle
            can_join_later = is_late and self.peers(service.role)
            return service.peer or service.is_alias or service.removal_reason or can_join_later

        while not all(map(is_settled, self.services)):
            await asyncio.sleep(0.02)
            trainers = [s.peer for s in self.services if s.peer and PROGRAMS[s.role] == "trainer"]
            lacking = any(not (s.handle or is_settled(s)) for s in self.services)
            if not trainers:
                held_since = time.monotonic()
            elif self.settings.queue and lacking and time.monotonic() > held_since + wait + 1:
                # Another run may hold the missing services while it waits for this trainer.
                for peer in trainers:
                    peer.drain()
        self.started = True

    def cancel_tasks(self) -> None:
        for task in filter(None, [*self._watchers, *(service.task for service in self.services)]):
            task.cancel()


def _launcher(
    workload: Workload, placements: Sequence[Placement], folder: RunFolder
) -> contextlib.AbstractAsyncContextManager[Launched]:
    if not workload.config.ray.address:
        return launch_locally(workload, placements, folder)
    from quartet_coordinator.cluster.launchers.on_ray import launch_on_ray

    return launch_on_ray(workload, folder)


@contextlib.asynccontextmanager
async def start_cluster(
    workload: Workload, placements: Sequence[Placement], folder: RunFolder
) -> AsyncIterator[Cluster]:
    """Cancels the body if a role cannot be supplied. However it ends, no process is left."""
    async with _launcher(workload, placements, folder) as launched, task_group() as tasks:
        config = workload.config
        cluster = Cluster(config.services, config.run.priority, folder, launched, tasks)
        await cluster.lease_services(workload.roles)
        yield cluster
        cluster.cancel_tasks()
