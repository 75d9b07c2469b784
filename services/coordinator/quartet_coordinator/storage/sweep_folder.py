"""A sweep's folder: a run folder for each combination, and a list of them in their order."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from quartet.errors import InputError
from quartet.files import write_durably

# It is hidden, so that a shell's `SWEEP/*` gives only runs.
_LIST = ".sweep.json"


def is_sweep(path: Path) -> bool:
    return (path / _LIST).is_file()


def runs_in(path: Path) -> list[Path]:
    """Returns those of a sweep's runs that have a folder. Any other path stands for itself."""
    if not is_sweep(path):
        return [path]
    try:
        names = TypeAdapter(list[str]).validate_json((path / _LIST).read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{path / _LIST} is damaged; remove it, and repeat the sweep") from None
    return [path / name for name in names if (path / name).is_dir()]


def list_runs(path: Path, runs: Sequence[Path]) -> None:
    """Adds runs to the folder's list, after those of earlier sweeps."""
    earlier = runs_in(path) if is_sweep(path) else []
    names = [str(run.relative_to(path)) for run in dict.fromkeys([*earlier, *runs])]
    try:
        path.mkdir(parents=True, exist_ok=True)
        write_durably(path / _LIST, json.dumps(names, indent=2).encode())
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error
