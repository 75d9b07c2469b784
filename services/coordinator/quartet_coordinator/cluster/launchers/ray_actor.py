"""The Ray actor that runs one process of a service on its node."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import ray

from quartet.local_imports import local_sources
from quartet.rpc.credentials import CERTS_VARIABLE, TOKEN_VARIABLE, Credentials
from quartet.telemetry.export import FLUSH_SECONDS
from quartet_coordinator.cluster.launchers.env_vars import launched_environment, service_command
from quartet_coordinator.cluster.launchers.process import ServiceDied, ServiceProcess


@dataclass(frozen=True, repr=False)
class LaunchSpec:
    name: str
    program: str
    arguments: Sequence[str]
    variables: Mapping[str, str]
    credentials: Credentials
    functions: Sequence[str]
    sources: Mapping[Path, bytes]  # This is the functions' code, for a node that lacks it.
    log_copy: Path  # This path is on the coordinator's host.
    silence: float
    port: int = 0


class ServiceActor:
    """If the actor or its run dies, the service's standard input closes and it exits."""

    def __init__(self) -> None:
        self._home = Path(tempfile.mkdtemp(prefix="quartet-"))
        atexit.register(shutil.rmtree, self._home, ignore_errors=True)
        self._log_path = self._home / "service.log"
        self._log_path.touch()
        self._log = self._log_path.open("rb")
        self._process: ServiceProcess | None = None

    def _function(self, reference: str, sources: Mapping[Path, bytes]) -> str:
        file, _, name = reference.rpartition(":")
        path = Path(file)
        local = local_sources(path) if path.is_file() else {}
        # The node's own files are used, with any data beside them, only if all their code agrees.
        if local and local.items() <= sources.items():
            return reference
        root = self._home / "code"
        for other, source in sources.items():
            copy = root / other.relative_to("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source)
        return f"{root / path.relative_to('/')}:{name}"

    def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    def start(self, spec: LaunchSpec) -> None:
        spec.credentials.write(self._home / "certs")
        environment = launched_environment(spec.name) | dict(spec.variables)
        environment[CERTS_VARIABLE] = str(self._home / "certs")
        environment.pop(TOKEN_VARIABLE, None)
        # Ray sets it to 1 for an actor that reserves no CPU.
        environment.pop("OMP_NUM_THREADS", None)
        command = [*service_command(spec.program), *spec.arguments]
        command += [f"--function={self._function(f, spec.sources)}" for f in spec.functions]
        self._process = ServiceProcess(
            spec.name, command, environment, self._log_path, self.host(), spec.port, spec.silence
        )
        self._process.shown_log = spec.log_copy

    def poll(self) -> tuple[bytes, str, str]:
        """Returns the log's new part, the address if known, and the cause if the service died."""
        if self._process is None:
            return b"", "", ""
        cause = ""
        try:
            self._process.check_alive()
        except ServiceDied as error:
            cause = str(error)
        return self._log.read(1 << 22), self._process.announced(), cause

    def stop(self) -> bytes:
        """Returns the rest of the log."""
        if self._process is not None:
            self._process.terminate()
            self._process.stop(FLUSH_SECONDS)
        shutil.rmtree(self._home, ignore_errors=True)
        return self._log.read(1 << 22)
