"""Where a run's processes are, and who brings them back."""

import contextlib
from pathlib import Path

import psutil

from tests.support.runs import alive
from tests.support.services import REWARDS


def _network_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None


class Launched:
    """The run starts its services, and restarts them."""

    partitions = False

    def __init__(self, roles):
        self.roles, self.services = roles, {}

    def adopt(self, run):
        self._run = run
        run.environment["STORM"] = self._mark = str(run.home)

    def leftovers(self):
        everyone = psutil.process_iter(["environ"])
        return alive(
            process
            for process in everyone
            if (process.info["environ"] or {}).get("STORM") == self._mark
        )

    def tend(self):
        pass

    def processes(self, role):
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            entries = self._run.services("trainer" if role == "rank" else role)
            found = [psutil.Process(entry["pid"]) for entry in entries if entry["pid"]]
            children = [child for process in found for child in process.children()]
            return alive(children if role == "rank" else found)
        return []


class Hosts:
    """Each service has a network namespace, and a supervisor that is not the run."""

    partitions = True

    def __init__(self, network, certs, disk, roles):
        self.roles, self.services = sorted(set(roles)), {"wait": 120.0}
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
            host.command += ["--interface=eth0"] if role != "reward" else []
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

    def leftovers(self):
        """On any host, besides its service and what holds its namespaces."""
        hosts = {_network_of(host.pid) for host in (self._head, *self._started)}
        expected = {
            process.pid for process in (self._head, *self._started, *self._started.values())
        }
        return [pid for pid in psutil.pids() if pid not in expected and _network_of(pid) in hosts]

    def hosts(self, role):
        return (
            [self._head] if role == "coordinator" else [h for h in self._started if h.role == role]
        )

    def processes(self, role):
        running = [self._started[host] for host in self.hosts(role)]
        return [psutil.Process(process.pid) for process in running if process.poll() is None]
