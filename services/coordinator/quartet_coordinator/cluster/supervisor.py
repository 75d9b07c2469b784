"""Keeping one service in a run: leased and loaded, and brought back when it is lost."""

import asyncio
import contextlib
import functools
import logging
import math
import tempfile
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from quartet.concurrency import task_group, until
from quartet.errors import EvictedError, InputError, QuartetError
from quartet.rpc.credentials import Credentials
from quartet.rpc.peer import Peer, ServiceError
from quartet.rpc.settings import PROTOCOL_VERSION, silence_options
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.cluster.addresses import PROGRAMS
from quartet_coordinator.cluster.launchers.launcher import Handle
from quartet_coordinator.cluster.launchers.process import START_SECONDS, ServiceDied
from quartet_coordinator.console import report

if TYPE_CHECKING:
    from quartet_coordinator.cluster.cluster import Cluster

log = logging.getLogger(__name__)

# A loader loads something on a service that has joined or come back.
Loader = Callable[[Peer], Coroutine[None, None, None]]
_PAUSE_SECONDS = 0.5


@functools.cache
def _started() -> int:
    """Tells this process from earlier ones. A warm one shares its imports' time with them."""
    return time.time_ns()


def check_fits_role(peer: Peer, about: DescribeResponse) -> None:
    if about.protocol_version != PROTOCOL_VERSION:
        raise QuartetError(
            f"{peer} speaks protocol {about.protocol_version}, not {PROTOCOL_VERSION}; "
            "install the same release on both hosts"
        )
    if about.role != PROGRAMS[peer.role]:
        raise InputError(f"{peer.address} is a {about.role} service; correct services.{peer.role}")


async def check_shared_folder(trainer: Peer, folder: Path) -> None:
    """Refuses a trainer that cannot see `folder`, since the first checkpoint would fail."""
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


class Service:
    """The run starts a service by its `handle`, or else finds it at its `address`."""

    def __init__(
        self, cluster: "Cluster", role: str, address: str = "", handle: Handle | None = None
    ) -> None:
        self._cluster, self.role, self.address, self.handle = cluster, role, address, handle
        self.peer: Peer | None = None  # It is set while the service is leased.
        self.about: DescribeResponse | None = None  # This is its last description.
        self.is_alias = False  # If so, this is a second address of another service's process.
        self.removal_reason = ""  # It is set once the run has let the service go.
        self._joined_late = cluster.started
        self._failures = self._loading = 0
        self._has_worked = self._was_leased = False
        self._tasks: asyncio.TaskGroup | None = None
        self.task: asyncio.Task[None] | None = None

    @property
    def is_ready(self) -> bool:
        return bool(self.peer and self.peer.takes_work and not self._loading)

    def note_progress(self) -> None:
        if self.is_ready:
            self._failures, self._has_worked = 0, True

    def load(self, loader: Loader) -> None:
        async def loading(peer: Peer) -> None:
            try:
                await loader(peer)
            except ServiceError as error:
                # This must be settled now, while the lease is still watched.
                await error.is_loss()
                raise

        def done(_: object) -> None:
            self._loading -= 1

        if self._tasks and self.peer and not self.peer.gone.is_set():
            self._loading += 1
            self._tasks.create_task(loading(self.peer)).add_done_callback(done)

    def ask_to_leave(self) -> None:
        self.removal_reason = self.removal_reason or "it was asked to leave"
        if self.peer:
            self.peer.drain()
        elif self.task:
            self.task.cancel()

    async def supervise(self) -> None:
        while not self.removal_reason:
            try:
                await self._hold_lease()
            except EvictedError:
                raise
            except QuartetError as error:
                self._handle_failure(error)
            if self.handle:
                await self.handle.stop()
            await asyncio.sleep(_PAUSE_SECONDS * max(self._failures, 0.1))

    def _handle_failure(self, error: QuartetError) -> None:
        """Decides whether to retry or to remove the service. Raises if the run cannot go on."""
        cluster, lost = self._cluster, isinstance(error, ServiceDied)
        # While a run only queues for someone else's service, that service's restarts do not count.
        if self.handle or cluster.started or not lost:
            self._failures += 1
        others = [other for other in cluster.in_role(self.role) if other is not self]
        is_permanent = isinstance(error, InputError) or not (lost or self._has_worked)
        role_has_worked = any(service._has_worked for service in [self, *others])
        # Raising here cancels the run without a save, so it is only for a role that never worked.
        if is_permanent and not (self._joined_late or role_has_worked):
            raise error
        if not is_permanent and self._failures <= cluster.settings.restarts:
            report(f"{error}\n{'Starting it again' if self.handle else 'Waiting for its return'}.")
            return
        repeated = f"the {self.role} service failed {self._failures} times in a row: {error}"
        self.removal_reason = repeated if self._failures > 1 else str(error)
        if not any(other.peer or other._has_worked for other in others):
            if not cluster.started:
                raise QuartetError(self.removal_reason) from error
            # The next call that needs the role raises this, so the run can still save.
            cluster.role_failures[self.role] = self.removal_reason
            return
        report(f"{self.removal_reason}\nGoing on without it.")

    async def _hold_lease(self) -> None:
        """Starts and leases the service. Returns if it leaves in good order, or else raises."""
        handle = self.handle
        if handle:
            self.address = await handle.start()
        credentials = handle.credentials if handle else Credentials.from_environment()
        options = silence_options(self._cluster.settings.silence_of(self.role))
        async with Peer(self.role, self.address, credentials, options) as peer:
            try:
                async with task_group() as self._tasks:
                    if handle:
                        self._tasks.create_task(handle.watch())
                    await self._lease(peer)
                    self._tasks.create_task(peer.watch_lease())
                    self.peer = peer
                    self._cluster.on_leased(self)
                    await peer.gone.wait()
                    raise peer.loss
            except (ServiceError, ServiceDied) as error:
                self.peer = None
                if peer.leaving:
                    report(f"{peer} has left")
                    return
                if isinstance(error, ServiceDied) or not await error.is_loss():
                    raise
                # A dead process explains more, but calls fail a moment before its death shows.
                with contextlib.suppress(TimeoutError):
                    if handle:
                        await asyncio.wait_for(handle.watch(), 1.5)
                raise ServiceDied(str(error)) from error
            finally:
                self.peer = self._tasks = None

    async def _connect(self, peer: Peer) -> None:
        cluster, wait = self._cluster, self._cluster.settings.wait
        if self.handle or not (self._was_leased or self._joined_late):
            try:
                await peer.connect(START_SECONDS if self.handle else wait)
                return
            except ServiceError as error:
                silent = error.code is grpc.StatusCode.UNAVAILABLE and not self.handle
                if not (silent and any(other.about for other in cluster.in_role(self.role))):
                    raise
                report(f"{error}\nGoing on without it until it answers.")
        await peer.connect(math.inf)

    async def _lease(self, peer: Peer) -> None:
        cluster = self._cluster
        while True:
            await self._connect(peer)
            about = await peer.describe()
            check_fits_role(peer, about)
            others = (s for s in cluster.services if s.role == self.role and s is not self)
            same = [s for s in others if s.about and s.about.instance == about.instance]
            # A duplicate that is still draining only has to be waited for.
            self.is_alias = any(not s.removal_reason for s in same)
            if not (self.is_alias or any(s.peer for s in same)):
                break
            await asyncio.sleep(1)
        self.about = about
        if cluster.settings.queue:
            # Roles are leased in a fixed order, so that two runs cannot deadlock.
            await until(lambda: cluster.has_leased_earlier_roles(self.role))
            if about.runs and about.role != "reward":
                report(f"waiting for {peer}, which the run {about.runs[0]!r} has")
        await peer.lease(
            cluster.folder.path.name,
            owner=f"{cluster.folder.owner}/{self.role}",
            started=_started(),
            wait=cluster.settings.queue or self._was_leased,
            priority=cluster.priority,
            returning=cluster.started and self._was_leased,
        )
        first, self._was_leased = not self._was_leased, True
        if first and about.role == "trainer":
            await check_shared_folder(peer, cluster.folder.path)
        if cluster.started:
            report(f"{peer} has joined")
