"""Writes that survive a crash or a power cut, and reads that notice damage."""

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

SHARED_MEMORY = Path("/dev/shm")


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    """Replaces a file atomically, so that it has its old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    # A partial file that a crash left behind would keep its old mode.
    partial.unlink(missing_ok=True)
    partial.write_bytes(data)
    sync_file(partial)
    partial.replace(path)
    sync_file(path.parent)


def match_folder_mode(path: Path) -> None:
    """Makes a file as readable as its folder. safetensors writes for the owner alone."""
    # Some mounted stores have no modes to change.
    with contextlib.suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)


def sync_folder(folder: Path) -> None:
    """Finishes a folder of a model's files: each is as readable as the folder, and on disk."""
    for path in folder.iterdir():
        if path.is_file():
            match_folder_mode(path)
        sync_file(path)
    sync_file(folder)


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(cache, "quartet").absolute()


def _checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def seal(record: Mapping[str, Any]) -> bytes:
    return json.dumps({**record, "checksum": _checksum(record)}, indent=2).encode()


def unseal(data: bytes) -> dict[str, Any]:
    record = json.loads(data)
    if not isinstance(record, dict) or record.pop("checksum", None) != _checksum(record):
        raise ValueError("its checksum is wrong")
    return record


def memory_file() -> IO[bytes]:
    """Returns an empty file in memory, to share with children. It has no name to leave behind."""
    return tempfile.TemporaryFile(buffering=0, dir=SHARED_MEMORY)
