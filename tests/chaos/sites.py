"""Where a run's processes are, and who brings them back."""

import contextlib

import psutil

from tests.support.runs import alive
from tests.support.services import REWARDS


class Launched:
    """The run starts its services, and restarts them."""

    partitions = False

    def __init__(self, roles):
        self.roles, self.services, self.seen = roles, {}, set()

    def adopt(self, run):
        self._run = run

    def tend(self):
        pass

    def processes(self, role):
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            entries = self._run.services("trainer" if role == "rank" else role)
            found = [psutil.Process(entry["pid"]) for entry in entries if entry["pid"]]
            children = [child for process in found for child in process.children()]
            self.seen.update(found, children)
            return alive(children if role == "rank" else found)
        return []


class Hosts:
    """Each service has a network namespace, and a supervisor that is not the run."""

    partitions = True

    def __init__(self, network, certs, disk, roles):
        self.roles, self.services, self.seen = sorted(set(roles)), {"wait": 120.0}, set()
        self._head, self._started = network.host("head"), {}
        for number, role in enumerate(roles):
            host = network.host(f"{role}-{number}")
            options = {
                "trainer": ["trainer", f"--root={disk}"],
                "critic": ["trainer", f"--root={disk}"],
                "rollout": ["rollout"],
                "reward": ["reward", f"--function={REWARDS}:moody"],
            }
            host.role, host.command = (
                role,
                ["quartet", "serve", *options[role], "--listen=0.0.0.0:7100"],
            )
            host.command += ["--interface=eth0"] * (role != "reward")
            self._started[host] = None
            address = f"{host.ip}:7100"
            self.services[role] = (
                address
                if role in ("trainer", "critic")
                else [*self.services.get(role, []), address]
            )
        for host in network.hosts:
            host.environment["QUARTET_CERTS"] = str(certs)
        self.tend()

    def adopt(self, run):
        run.prefix, run.environment = self._head.enter(run.home), self._head.environment

    def tend(self):
        for host, process in self._started.items():
            if process is None or process.poll() is not None:
                self._started[host] = host.start(*host.command)

    def hosts(self, role):
        return (
            [self._head] if role == "coordinator" else [h for h in self._started if h.role == role]
        )

    def processes(self, role):
        running = [self._started[host] for host in self.hosts(role)]
        return [psutil.Process(process.pid) for process in running if process.poll() is None]
