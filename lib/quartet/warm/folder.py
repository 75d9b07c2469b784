"""The private folder that holds the templates' sockets. They live while its lock is held."""

import contextlib
import fcntl
import hashlib
import os
import socket
import sys
from pathlib import Path
from typing import IO, Self

from quartet.errors import InputError
from quartet.files import cache_folder

WARM_VARIABLE = "QUARTET_WARM"


def location() -> Path | None:
    """Returns the folder for this installation on this machine, unless warm starts are off.

    A fork stays in its template's container and Slurm job, so each of those has a folder too.
    """
    if (root := os.environ.get(WARM_VARIABLE)) == "off":
        return None
    place = [socket.gethostname(), sys.prefix, os.geteuid(), os.environ.get("SLURM_JOB_ID")]
    namespaces = (path for path in Path("/proc/self/ns").iterdir() if "_" not in path.name)
    place += sorted(str(namespace.readlink()) for namespace in namespaces)
    name = hashlib.sha256(repr(place).encode()).hexdigest()[:16]
    return Path(root or cache_folder() / "warm", name).absolute()


class WarmFolder:
    def __init__(self, path: Path) -> None:
        """Raises InputError if another user could enter the folder."""
        self.path = path
        self._descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
        # This names the folder that is checked here, and is short enough for a socket's address.
        self._opened = Path(f"/proc/self/fd/{self._descriptor}")
        self._lock = self._opened / "lock"
        status = os.fstat(self._descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            self.close()
            raise InputError(
                f"{path} is open to other users; remove it, or set {WARM_VARIABLE} to a folder of "
                "your own"
            )

    @classmethod
    def make(cls, path: Path) -> Self:
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot make {path}: {error.strerror}; set {WARM_VARIABLE} to a folder of your own"
            ) from error
        return cls(path)

    def close(self) -> None:
        os.close(self._descriptor)

    def hold(self) -> IO[str]:
        """Returns the locked file, for its holder's pid. Raises BlockingIOError if it is held."""
        file = self._lock.open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise
        file.truncate(0)
        return file

    def holder(self) -> int | None:
        """Returns the process that keeps the templates alive, if there is one."""
        with contextlib.suppress(FileNotFoundError, ValueError), self._lock.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read())
        return None

    def address(self, name: str) -> Path:
        return self._opened / name

    def templates(self, package: str = "quartet_*") -> list[Path]:
        """Returns the sockets, named PACKAGE.PID. The one that was last used comes first."""
        used = {}
        for path in self._opened.glob(f"{package}.*"):
            with contextlib.suppress(FileNotFoundError):
                used[path] = path.stat().st_mtime_ns
        return sorted(used, key=used.__getitem__, reverse=True)
