"""`quartet up` and `quartet down`: keeping this machine's services warm between runs."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from quartet.concurrency import together, until
from quartet.errors import InputError, QuartetError
from quartet.warm.folder import WARM_VARIABLE, WarmFolder, location
from quartet.warm.process import NotWarm, connect, find_template, template_pid
from quartet_coordinator.cli.stand_in import PACKAGE
from quartet_coordinator.cluster.launchers.env_vars import launched_environment
from quartet_coordinator.console import say

_ROLES = ("coordinator", "trainer", "rollout", "reward")


def _location() -> Path:
    if (path := location()) is None:
        raise InputError(f"{WARM_VARIABLE} is off; unset it first")
    return path


async def _warm(role: str) -> str:
    """Returns why the role cannot be kept warm, or nothing."""
    package, environment = f"quartet_{role}", launched_environment(role)
    if role == "coordinator":
        package, environment = PACKAGE, dict(os.environ)
    try:
        if template := await find_template(package, environment):
            template.close()
    except NotWarm as error:
        return str(error)
    return ""


def _warm_all() -> dict[str, str]:
    """Waits until each role is warm. Returns those that cannot be, with the causes."""
    causes = asyncio.run(together(map(_warm, _ROLES)))
    return {role: cause for role, cause in zip(_ROLES, causes, strict=True) if cause}


def up() -> None:
    with contextlib.closing(WarmFolder.make(_location())) as folder:
        was_up = folder.holder()
        while not folder.holder():
            with contextlib.suppress(BlockingIOError), folder.hold() as lock:
                holder = subprocess.Popen(
                    [sys.executable, "-P", "-m", "quartet.warm.holder"],
                    stdin=lock,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
                lock.write(str(holder.pid))
        cold = _warm_all()
        if len(cold) == len(_ROLES):
            _end(folder)
            raise QuartetError(f"nothing can be kept warm: {cold['coordinator']}")
    for role, cause in cold.items():
        say(f"The {role} will start cold: {cause}")
    roles = ", ".join(role for role in _ROLES if role not in cold)
    say(f"{'Already warm' if was_up else 'Warm'}: {roles}. Runs use them until `quartet down`.")


def _is_alive(process: psutil.Process) -> bool:
    """A container's first process may never collect those that have ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _end(folder: WarmFolder) -> None:
    pids, processes = [folder.holder()], []
    for address in folder.templates():
        # The number of a template that no longer listens may be another process's by now.
        with contextlib.suppress(OSError), contextlib.closing(connect(address)):
            pids.append(template_pid(address))
    for pid in filter(None, pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(process := psutil.Process(pid))
            process.kill()
    asyncio.run(until(lambda: not any(map(_is_alive, processes))))
    shutil.rmtree(folder.path, ignore_errors=True)


def down() -> None:
    was_up = False
    if (path := _location()).is_dir():
        with contextlib.closing(WarmFolder(path)) as folder:
            was_up = bool(folder.holder())
            _end(folder)
    say("Stopped. Runs that have started go on." if was_up else "Nothing was being kept warm.")


@contextlib.contextmanager
def keeping_warm() -> Iterator[None]:
    """Gives this process's children warm services of their own, unless `quartet up` does."""
    if (path := location()) is None or _is_up(path):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="quartet-warm-") as root:
        os.environ[WARM_VARIABLE] = root
        with contextlib.closing(WarmFolder.make(_location())) as folder, folder.hold() as lock:
            print(os.getpid(), file=lock, flush=True)
            try:
                yield
            finally:
                lock.close()
                _end(folder)


def _is_up(path: Path) -> bool:
    with contextlib.suppress(OSError, InputError), contextlib.closing(WarmFolder(path)) as folder:
        return bool(folder.holder())
    return False
