"""The services that someone else started."""

import asyncio
import time

from quartet.errors import InputError, QuartetError
from quartet.rpc.credentials import Credentials
from quartet.rpc.network import is_loopback, join_address, resolve, split_address
from quartet_coordinator.settings.deployment import ServicesConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.roles import Roles

# This names the program that serves each role.
PROGRAMS = {
    "trainer": "trainer",
    "critic": "trainer",
    "rollout": "rollout",
    "reward": "reward",
    "reference": "reward",
    "teacher": "reward",
}


def given_addresses(services: ServicesConfig, roles: Roles) -> list[tuple[str, str]]:
    return [(role, at) for role, at in services.addresses if role in roles]


def is_remote(address: str) -> bool:
    return not is_loopback(split_address(address)[0])


def check_addresses(config: Config, roles: Roles) -> None:
    services = config.services
    for _, address in given_addresses(services, roles):
        Credentials.from_environment().check_protects(address)
    on_ray = config.ray.address and not services.rollout
    elsewhere = on_ray or any(map(is_remote, services.rollout))
    if services.trainer and not is_remote(services.trainer) and elsewhere:
        raise InputError(
            f"rollout replicas on other hosts must reach the trainer, which they cannot at "
            f"{services.trainer}; give services.trainer its host's name"
        )


async def resolved(host: str, seconds: float) -> list[str]:
    deadline = time.monotonic() + seconds
    while not (ips := await asyncio.to_thread(resolve, host)):
        if time.monotonic() >= deadline:
            raise QuartetError(
                f"the name {host} cannot be resolved; check it, or give an IP address"
            )
        await asyncio.sleep(0.5)
    return ips


async def replicas_at(role: str, address: str, seconds: float) -> list[str]:
    """A name stands for a replica at each of its IP addresses."""
    host, port = split_address(address)
    if PROGRAMS[role] == "trainer" or is_loopback(host):
        return [address]
    return [join_address(ip, port) for ip in await resolved(host, seconds)]
