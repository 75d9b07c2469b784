"""Hosts on one machine: each has its own network, name, mounts and shared memory, and a veth."""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.runs import QUARTET, wait_until


class Host:
    """Its /srv is empty but for `mounts`, and `hidden` folders are empty too."""

    def __init__(self, network, name, ip, mounts=(), hidden=()):
        self.network, self.name, self.ip = network, name, ip
        self.environment = {
            "PATH": f"{Path(QUARTET).parent}:{os.environ['PATH']}",
            "HOME": "/srv",
            "OMP_NUM_THREADS": "1",
            **{key: os.environ[key] for key in ("PYTHONPATH",) if key in os.environ},
        }
        steps = [
            f"hostname {name}",
            "ip link set lo up",
            "mount -t tmpfs none /dev/shm",
            "mount -t tmpfs none /srv",
            f"mount --bind {network.names} /etc/hosts",
            f"mount --bind {network.resolver} /etc/resolv.conf",
        ]
        for source, target, writable in mounts:
            mode = "rw" if writable else "ro"
            steps.append(
                shlex.join(["mount", "--mkdir", "--bind", "-o", mode, str(source), target])
            )
        steps += [f"mount -t tmpfs none {folder}" for folder in hidden]
        script = " && ".join([*steps, "echo ready", "exec cat"])
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        network.stack.callback(self._holder.communicate)

    def enter(self, folder="/srv"):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", f"--wdns={folder}"]

    def run(self, *command, status=0, folder="/srv", **variables):
        result = subprocess.run(
            [*self.enter(folder), *map(str, command)],
            env=self.environment | variables,
            capture_output=True,
            text=True,
        )
        result.output = result.stdout + result.stderr
        assert status is None or result.returncode == status, result.output + self.network.logs()
        return result

    def start(self, *command, folder="/srv", **variables):
        with (self.network.folder / f"{self.name}.log").open("a") as log:
            process = subprocess.Popen(
                [*self.enter(folder), *map(str, command)],
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.network.stack.callback(_end, process)
        return process

    def wait_for(self, process, *check, **variables):
        def passes():
            assert process.poll() is None, self.network.logs()
            return self.run(*check, status=None, **variables).returncode == 0

        wait_until(passes, 300, pause=2)

    def plug(self, state):
        """`up` or `down`, at the switch, so that the host itself sees only silence."""
        port, joined = f"port{self.network.hosts.index(self) + 1}", state == "up"
        self.network.switch.run(
            "ip", "link", "set", port, *(["master", "bridge"] if joined else ["nomaster"])
        )

    def listeners(self):
        """The addresses that TCP sockets listen on."""
        lines = self.run("ss", "--no-header", "--listening", "--tcp", "--numeric").stdout
        return [
            line.split()[3].replace("[::ffff:", "").replace("]", "") for line in lines.splitlines()
        ]


def _end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Network:
    """A bridge in a namespace of its own. Nothing on it has a route to anywhere else."""

    def __init__(self, folder):
        if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("needs the right to make namespaces")
        self.folder, self.stack, self.hosts = folder, contextlib.ExitStack(), []
        self.names, self.resolver = folder / "hosts", folder / "resolv.conf"
        self.names.write_text("127.0.0.1 localhost\n")
        self.resolver.write_text("nameserver 127.0.0.1\n")
        self.switch = Host(self, "switch", None)
        self.switch.run("sh", "-c", "ip link add bridge type bridge && ip link set bridge up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stack.close()

    def host(self, name, *aliases, **options):
        number = len(self.hosts) + 1
        host = Host(self, name, f"10.77.0.{number}", **options)
        self.hosts.append(host)
        self.switch.run(
            "sh",
            "-c",
            f"ip link add port{number} type veth peer name eth0 netns {host.pid}"
            f" && ip link set port{number} master bridge up",
        )
        host.run("sh", "-c", f"ip address add {host.ip}/24 dev eth0 && ip link set eth0 up")
        with self.names.open("a") as names:
            names.writelines(f"{host.ip} {each}\n" for each in (name, *aliases))
        return host

    def logs(self):
        paths = self.folder.glob("*.log")
        return "".join(f"\n--- {path.stem}\n{path.read_text()[-600:]}" for path in paths)
