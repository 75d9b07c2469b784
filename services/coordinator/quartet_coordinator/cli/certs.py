"""`quartet certs`: credentials for several hosts."""

from pathlib import Path

from quartet.errors import InputError
from quartet.rpc.credentials import CERTS_VARIABLE, FILES, Credentials
from quartet_coordinator.console import say


def make_certs(folder: Path) -> None:
    try:
        if any((folder / name).exists() for name in FILES):
            Credentials.read(folder)
            say(f"{folder} already holds credentials. To replace them, remove it first.")
            return
        Credentials.generate().write(folder)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    say(f"Copy {folder} to each host, keep it private, and set {CERTS_VARIABLE} to it there.")
