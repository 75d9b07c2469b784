"""Keeping one service in a run: leased and loaded, and brought back when it is lost."""

import asyncio
import contextlib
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

# Loads something on a service that has joined, or come back.
Loader = Callable[[Peer], Coroutine[None, None, None]]
_STARTED = time.time_ns()
_PAUSE_SECONDS = 0.5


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


class Service:
    """One that the run starts, by its `handle`, or else one at an address."""

    def __init__(
        self, cluster: "Cluster", role: str, address: str = "", handle: Handle | None = None
    ) -> None:
        self._cluster, self.role, self.address, self.handle = cluster, role, address, handle
        self.peer: Peer | None = None  # while it is leased
        self.about: DescribeResponse | None = None  # as it was last seen
        self.twin = False  # it is another's process, under a second address
        self.ending = ""  # why the run no longer has it, if so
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
                # While the lease is still watched.
                await error.is_loss()
                raise

        def done(_: object) -> None:
            self._loading -= 1

        if self._tasks and self.peer and not self.peer.gone.is_set():
            self._loading += 1
            self._tasks.create_task(loading(self.peer)).add_done_callback(done)

    def dismiss(self) -> None:
        self.ending = self.ending or "it was asked to leave"
        if self.peer:
            self.peer.drain()
        elif self.task:
            self.task.cancel()

    async def keep(self) -> None:
        while not self.ending:
            try:
                await self._attend()
            except EvictedError:
                raise
            except QuartetError as error:
                self._count(error)
            if self.handle:
                await self.handle.stop()
            await asyncio.sleep(_PAUSE_SECONDS * max(self._failures, 0.1))

    def _count(self, error: QuartetError) -> None:
        """Raises if the run cannot go on."""
        cluster, lost = self._cluster, isinstance(error, ServiceDied)
        # While a run only queues for a service, the restarts of that are not its concern.
        self._failures += bool(self.handle or cluster.started or not lost)
        others = [other for other in cluster.in_role(self.role) if other is not self]
        hopeless = isinstance(error, InputError) or not (lost or self._has_worked)
        # Raising here cancels the run without a save, so it is only for a role that never worked.
        if hopeless and not (self._joined_late or any(s._has_worked for s in [self, *others])):
            raise error
        if not hopeless and self._failures <= cluster.config.services.restarts:
            report(f"{error}\n{'Starting it again' if self.handle else 'Waiting for its return'}.")
            return
        self.ending = str(error)
        if self._failures > 1:
            self.ending = f"the {self.role} service failed {self._failures} times in a row: {error}"
        if not any(other.peer or other._has_worked for other in others):
            if not cluster.started:
                raise QuartetError(self.ending) from error
            # Whoever next needs the role raises it, and the run can then still save.
            cluster.given_up[self.role] = self.ending
            return
        report(f"{self.ending}\nGoing on without it.")

    async def _attend(self) -> None:
        """Returns if it has left in good order."""
        handle, config = self.handle, self._cluster.config
        if handle:
            self.address = await handle.start()
        credentials = handle.credentials if handle else Credentials.from_environment()
        options = silence_options(config.services.silence_of(self.role))
        async with Peer(self.role, self.address, credentials, options) as peer:
            try:
                async with task_group() as self._tasks:
                    if handle:
                        self._tasks.create_task(handle.watch())
                    await self._lease(peer)
                    self._tasks.create_task(peer.watch_lease())
                    self.peer = peer
                    self._cluster.welcome(self)
                    await peer.gone.wait()
                    raise peer.loss
            except (ServiceError, ServiceDied) as error:
                self.peer = None
                if peer.leaving:
                    report(f"{peer} has left")
                    return
                if isinstance(error, ServiceDied) or not await error.is_loss():
                    raise
                # A death is the better report, but it breaks calls a moment before it shows.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(handle.watch(), 1.5) if handle else None
                raise ServiceDied(str(error)) from error
            finally:
                self.peer = self._tasks = None

    async def _connect(self, peer: Peer) -> None:
        cluster, wait = self._cluster, self._cluster.config.services.wait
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
        cluster, config = self._cluster, self._cluster.config
        while True:
            await self._connect(peer)
            about = await peer.describe()
            check_fits_role(peer, about)
            others = (s for s in cluster.services if s.role == self.role and s is not self)
            same = [s for s in others if s.about and s.about.instance == about.instance]
            # One that is still draining only has to be waited for.
            self.twin = any(not s.ending for s in same)
            if not (self.twin or any(s.peer for s in same)):
                break
            await asyncio.sleep(1)
        self.about = about
        if config.services.queue:
            # In one order, so that two runs never each hold what the other waits for.
            await until(lambda: cluster.holds_all_before(self.role))
            if about.runs and about.role != "reward":
                report(f"waiting for {peer}, which the run {about.runs[0]!r} has")
        await peer.lease(
            cluster.folder.path.name,
            owner=f"{cluster.folder.owner}/{self.role}",
            started=_STARTED,
            wait=config.services.queue or self._was_leased,
            priority=config.run.priority,
            returning=cluster.started and self._was_leased,
        )
        first, self._was_leased = not self._was_leased, True
        if first and about.role == "trainer":
            await check_sees(peer, cluster.folder.path)
        if cluster.started:
            report(f"{peer} has joined")
