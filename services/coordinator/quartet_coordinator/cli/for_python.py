"""The child process of `quartet.train`, whose standard input leads back to the caller."""

import os
import socket
from pathlib import Path
from typing import Any

from quartet.caller.link import Caller, Request
from quartet_coordinator.cli.train import train
from quartet_coordinator.config import load
from quartet_coordinator.config.stages import stages_of


def _settings(request: Request) -> dict[str, Any]:
    if isinstance(request.config, str):
        raw = load.read_settings(Path(request.config), [])
    else:
        tables = dict(request.config)
        base = tables.pop("extends", None)
        raw = load.dotted(load.read_settings(Path(str(base)), []) if base else {}, tables)
    for key, value in request.settings.items():
        load.set_key(raw, key, value)
    return raw


def train_for_python() -> None:
    connection = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    Caller.current = Caller(connection)
    request = Caller.current.request
    origin = request.config if isinstance(request.config, str) else "the config"
    stages = stages_of(_settings(request), Path("runs"), origin)
    train(stages, stages, dry_run=request.dry_run, accept_code_changes=request.accept_code_changes)
