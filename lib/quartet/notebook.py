"""Training from Python. A run gets a process of its own, away from a notebook's event loop."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quartet.errors import InputError, QuartetError


@dataclass(frozen=True)
class Run:
    """This is a run folder. Each list is read anew, so the run may be live."""

    folder: str | os.PathLike[str]

    def _lines(self, name: str) -> list[dict[str, Any]]:
        path = Path(self.folder, f"{name}.jsonl")
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._lines("metrics")

    @property
    def samples(self) -> list[dict[str, Any]]:
        return self._lines("samples")

    @property
    def alerts(self) -> list[dict[str, Any]]:
        return self._lines("alerts")

    @property
    def model(self) -> Path:
        """This is the folder to give to `from_pretrained`."""
        return Path(self.folder, "model")


def _toml(value: object) -> str:
    if value is None:
        # It would arrive as the text "null".
        raise InputError("a setting cannot be None; leave it out, and take it out of the config")
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_toml(key)} = {_toml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=os.fspath)


def train(
    config: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    settings: Mapping[str, object] = {},
    *,
    accept_code_changes: bool = False,
) -> Run:
    """Runs `quartet train`, with `settings` by their dotted keys. An interruption saves the run."""
    overrides = [f"{key}={_toml(item)}" for key, item in {**settings, "run.dir": folder}.items()]
    command = [sys.executable, "-P", "-m", "quartet_coordinator", "train", config, *overrides]
    if accept_code_changes:
        command.append("--accept-code-changes")
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, process_group=0
        ) as process,
    ):
        assert process.stdout is not None
        try:
            sys.stdout.writelines(process.stdout)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            sys.stdout.writelines(process.stdout)
            raise
        if status := process.wait():
            errors.seek(0)
            cause = errors.read().strip().removeprefix("error: ")
            raise (InputError if status == 2 else QuartetError)(cause)
    return Run(folder)
