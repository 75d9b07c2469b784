"""Writes that survive a crash or a power cut, and reads that notice damage."""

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
    """The file has its old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    sync_file(partial)
    partial.replace(path)
    sync_file(path.parent)


def sync_folder(folder: Path) -> None:
    for path in [*folder.iterdir(), folder]:
        sync_file(path)


def _checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def seal(record: Mapping[str, Any]) -> bytes:
    """As JSON, with a checksum."""
    return json.dumps({**record, "checksum": _checksum(record)}, indent=2).encode()


def unseal(data: bytes) -> dict[str, Any]:
    record = json.loads(data)
    if not isinstance(record, dict) or record.pop("checksum", None) != _checksum(record):
        raise ValueError("its checksum is wrong")
    return record


def memory_file() -> IO[bytes]:
    """An empty file in memory, to share with child processes. It has no name to leave behind."""
    return tempfile.TemporaryFile(buffering=0, dir=SHARED_MEMORY)
