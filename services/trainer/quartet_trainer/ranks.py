"""The trainer's ranks as a group, and the commands that keep them in step."""

import json
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from google.protobuf import json_format
from google.protobuf.message import Message

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.models.device import describe, local_device
from quartet.v1 import trainer_pb2, types_pb2

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# Followers wait this long for a command. Their liveness check is rank 0's lifeline.
_IDLE_TIMEOUT = timedelta(days=3650)


@dataclass(frozen=True)
class Command:
    """A request from trainer.proto, or none to unload."""

    request: Message | None
    batch: Batch | None = None


class Ranks:
    def __init__(self, rank: int, size: int, meeting_file: str) -> None:
        self.rank, self.size = rank, size
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        self.device = local_device()
        if self.device.type == "cuda":
            if size > torch.cuda.device_count():
                raise InputError(
                    f"{size} ranks need {size} GPUs; {torch.cuda.device_count()} found"
                )
            torch.cuda.set_device(self.device)
        # torch's usual rendezvous would open a port on every interface.
        store = dist.FileStore(meeting_file, size)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
        )
        self._commands = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self._results = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        own = describe(self.device).SerializeToString()
        self.devices = [
            types_pb2.Device.FromString(self._broadcast_bytes(own, source))
            for source in range(size)
        ]

    def _broadcast(self, array: np.ndarray, source: int = 0) -> None:
        dist.broadcast(torch.from_numpy(array.view(np.uint8)), source, self._commands)

    def _broadcast_bytes(self, data: bytes, source: int = 0) -> bytes:
        size = np.array([len(data)])
        self._broadcast(size, source)
        array = np.zeros(size[0], np.uint8)
        if self.rank == source:
            array[:] = np.frombuffer(data, np.uint8)
        self._broadcast(array, source)
        return array.tobytes()

    def send_command(self, command: Command) -> None:
        if self.size == 1:
            return
        columns = command.batch.columns() if command.batch else {}
        header: dict[str, Any] = {
            "columns": {name: (array.dtype.str, len(array)) for name, array in columns.items()}
        }
        if command.request is not None:
            header["type"] = command.request.DESCRIPTOR.name
            header["request"] = json_format.MessageToDict(command.request)
        self._broadcast_bytes(json.dumps(header).encode())
        for array in columns.values():
            self._broadcast(array)

    def receive_command(self) -> Command:
        header = json.loads(self._broadcast_bytes(b""))
        columns = {name: np.empty(size, dtype) for name, (dtype, size) in header["columns"].items()}
        for array in columns.values():
            self._broadcast(array)
        if "type" not in header:
            return Command(None)
        request = json_format.ParseDict(header["request"], getattr(trainer_pb2, header["type"])())
        return Command(request, Batch(**columns) if columns else None)

    def sum_to_first(self, array: np.ndarray) -> None:
        """Leaves the sum over ranks in rank 0's array."""
        if self.size > 1:
            dist.reduce(torch.from_numpy(array), 0, group=self._results)
