"""A trainer's state as files.

The files hold full tensors by name, so they do not depend on the ranks' layout, and nothing in them
is pickled. `index.json` is written last, and holds each file's checksum.
"""

import threading
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quartet.errors import DamagedError, summary
from quartet.files import match_folder_mode, seal, sync_file, unseal, write_durably

_INDEX = "index.json"
_READ_BYTES = 1 << 22


class Index(BaseModel, frozen=True):
    updates: int
    applied_updates: int
    scaler: dict[str, float] = {}  # under float16
    files: dict[str, int] = {}  # each one's CRC-32

    def write(self, folder: Path) -> None:
        write_durably(folder / _INDEX, seal(self.model_dump()))


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            value = zlib.crc32(data, value)
    return value


class StateWriter:
    """Writes one rank's files on a thread, while at most `max_queued` more wait in memory."""

    def __init__(self, folder: Path, rank: int, max_queued: int) -> None:
        self._folder, self._rank = folder, rank
        self._queue_slots = threading.Semaphore(max_queued)
        self._thread = ThreadPoolExecutor(1, "save")
        self._files: dict[str, Future[int]] = {}

    def add(self, tensors: dict[str, Tensor]) -> None:
        name = f"state-{self._rank:04}-{len(self._files):05}.safetensors"
        self._files[name] = self._thread.submit(self._write, self._folder / name, tensors)
        self._queue_slots.acquire()

    def _write(self, path: Path, tensors: dict[str, Tensor]) -> int:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file(tensors, path)
            match_folder_mode(path)
            sync_file(path)
            return _checksum(path)
        finally:
            tensors.clear()
            self._queue_slots.release()

    def finish(self) -> dict[str, int]:
        self._thread.shutdown()
        return {name: written.result() for name, written in self._files.items()}


class State(Mapping[str, Tensor]):
    """Reads tensors by `kind/name` on demand. Each of `ranks` verifies a share of the files."""

    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        try:
            self.index = Index.model_validate(unseal((folder / _INDEX).read_bytes()))
            for number, (name, checksum) in enumerate(self.index.files.items()):
                if number % ranks == rank and _checksum(folder / name) != checksum:
                    raise ValueError(f"{name} is not what was written")
                with safe_open(folder / name, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        self._paths[key] = folder / name
                        self.shapes[key] = file.get_slice(key).get_shape()
        except (OSError, ValueError, SafetensorError) as error:
            raise DamagedError(f"cannot read the state in {folder}: {summary(error)}") from error

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self._paths[key], "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
