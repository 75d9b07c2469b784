"""The local launcher: services as child processes."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial

from quartet.gpus import visible_gpus
from quartet.rpc.credentials import TOKEN_VARIABLE, Credentials, Tls
from quartet.rpc.network import own_host_towards, split_address
from quartet.warm.process import NotWarm, Template, find_template
from quartet_coordinator.cluster.addresses import PROGRAMS, is_remote, resolved
from quartet_coordinator.cluster.launchers import launcher
from quartet_coordinator.cluster.launchers.env_vars import launched_environment, service_command
from quartet_coordinator.cluster.launchers.launcher import Launched
from quartet_coordinator.cluster.launchers.process import ServiceProcess, stop_all
from quartet_coordinator.console import say
from quartet_coordinator.settings.deployment import ServicesConfig
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.workload import Workload
from quartet_coordinator.storage.folder import RunFolder

log = logging.getLogger(__name__)


async def _host_for_weights(services: ServicesConfig) -> str:
    """Both ends of a route must be reachable if either is on another host."""
    for address in filter(is_remote, filter(None, [services.trainer, *services.rollout])):
        return own_host_towards((await resolved(split_address(address)[0], services.wait))[0])
    return "127.0.0.1"


def _environment(placement: Placement, name: str, siblings: int, token: str) -> dict[str, str]:
    processes = siblings * placement.ranks
    share = max(1, len(os.sched_getaffinity(0)) // processes)
    threads = {"OMP_NUM_THREADS": str(share)} if processes > 1 else {}
    environment = launched_environment(name, threads)
    if placement.gpus:
        gpus = visible_gpus()
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[gpu] for gpu in placement.gpus)
    return environment | {TOKEN_VARIABLE: token}


class _Templates:
    """It finds each service's template, and says once how the services start."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    async def find(self, role: str, environment: Mapping[str, str]) -> Template | None:
        try:
            template = await find_template(f"quartet_{PROGRAMS[role]}", environment)
        except NotWarm as error:
            self._say(f"cold: {error}")
            return None
        if template:
            self._say(f"warm, after {template.delay}" if template.delay else "warm")
        return template

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.info("start    %s", text)
            say(f"start    {text}")


class _LocalService:
    def __init__(
        self,
        role: str,
        credentials: Credentials,
        find: Callable[[], Awaitable[Template | None]],
        start: Callable[..., ServiceProcess],
    ) -> None:
        self.role, self.credentials, self._find, self._start = role, credentials, find, start
        self.process: ServiceProcess | None = None
        self.pid: int | None = None

    async def start(self) -> str:
        self.process = self._start(template=await self._find())
        self.pid = self.process.pid
        return await self.process.address()

    async def watch(self) -> None:
        assert self.process is not None
        await self.process.watch()

    async def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            # A GPU's driver may take seconds to let a process go.
            await asyncio.to_thread(process.stop)

    async def release(self) -> None:
        await self.stop()


@contextlib.asynccontextmanager
async def launch_locally(
    workload: Workload, placements: Sequence[Placement], folder: RunFolder
) -> AsyncIterator[Launched]:
    config = workload.config
    credentials = Credentials(tls=Tls.from_environment()).with_new_token()
    roles, children = [placement.role for placement in placements], []
    templates = _Templates()
    for placement, name in zip(placements, launcher.names_of(placements), strict=True):
        role = placement.role
        command = [*service_command(PROGRAMS[role]), *launcher.arguments_of(role, workload)]
        command += [f"--function={function}" for function in launcher.functions_of(role, config)]
        command += launcher.gpu_arguments(placement)
        if placement.ranks > 1:
            command.append(f"--ranks={placement.ranks}")
        environment = _environment(placement, name, roles.count(role), credentials.token)
        host = "127.0.0.1"
        if role in ("trainer", "rollout"):
            host = await _host_for_weights(config.services)
        path, silence = folder.logs / f"{name}.log", config.services.silence_of(role)
        start = partial(ServiceProcess, name, command, environment, path, host, silence=silence)
        find = partial(templates.find, role, environment)
        children.append(_LocalService(role, credentials, find, start))
    try:
        yield Launched(children)
    finally:
        stop_all([child.process for child in children if child.process])
