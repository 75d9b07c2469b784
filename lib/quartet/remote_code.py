"""Whether transformers may import the Python files that come with a model.

A command does so if its config opts in. A service does so for one request at a time, and only if
the run and the service's command line have both opted in.
"""

import contextlib
import json
import os
from contextvars import ContextVar
from pathlib import Path

from quartet.errors import InputError

OPTION = "--trust-remote-code"
# With this set, a command lets transformers import torch, which otherwise only services do.
TORCH_VARIABLE = "QUARTET_IMPORT_TORCH"
# A service sets this from its command line, for itself and the processes of its other ranks.
_SERVICE_VARIABLE = "QUARTET_SERVICE_TRUSTS_CODE"
# These files name a model's own classes, under `auto_map`.
SETTINGS_FILES = ("config.json", "tokenizer_config.json")

_trusted = ContextVar("trusted", default=False)


def trust_code(trusted: bool) -> None:
    """Decides for the current context, and for the tasks and workers' calls that it starts."""
    _trusted.set(trusted)


def is_trusted() -> bool:
    return _trusted.get()


def let_service_trust_code(allowed: bool) -> None:
    os.environ[_SERVICE_VARIABLE] = "1" if allowed else ""


def service_may_trust_code() -> bool:
    return bool(os.environ.get(_SERVICE_VARIABLE))


def check_service_may_trust_code(name: str) -> None:
    if not service_may_trust_code():
        raise InputError(
            f"{name} has code of its own, which this service was not started to run; add {OPTION} "
            "to its `quartet serve` command, and start it again. docs/models.md has the way for "
            "compose, Helm and Slurm."
        )


def untrusted_code_error(name: str) -> InputError:
    return InputError(
        f"{name} needs code of its own. If you have read its .py files and trust them, add the "
        "setting model.trust_remote_code=true"
    )


def class_references(settings: Path | None) -> list[str]:
    """Returns the classes that a settings file names, as `module.Class` or `ID--module.Class`."""
    # transformers reports a damaged file, when it comes to read it.
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        named = json.loads(settings.read_bytes()).get("auto_map", ()) if settings else ()
        # A tokenizer has a list, of its slow class and its fast one.
        entries = named.values() if isinstance(named, dict) else [named]
        lists = ([entry] if isinstance(entry, str) else entry for entry in entries)
        return [reference for entry in lists for reference in entry if isinstance(reference, str)]
    return []


def runs_code_of(folder: Path) -> bool:
    """Returns whether loading the folder would now import code."""
    return is_trusted() and any(class_references(folder / file) for file in SETTINGS_FILES)
