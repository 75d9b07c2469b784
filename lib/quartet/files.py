"""Writes that survive a crash or a power cut."""

import os
from pathlib import Path


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    """The file has its old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def sync_folder(folder: Path) -> None:
    for path in [*folder.iterdir(), folder]:
        _sync(path)
