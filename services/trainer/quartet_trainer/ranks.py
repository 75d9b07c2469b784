"""The trainer's ranks as a group, and the commands that keep them in step."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from google.protobuf import json_format
from google.protobuf.message import Message

from quartet.batch import Batch
from quartet.errors import DamagedError, InputError
from quartet.models.device import describe, local_device
from quartet.rpc.credentials import Credentials
from quartet.rpc.peer import Peer
from quartet.rpc.rendezvous import RANKS_TABLE
from quartet.telemetry.spans import carrier
from quartet.v1 import trainer_pb2, types_pb2
from quartet.weights.rendezvous_store import RendezvousStore
from quartet_trainer.followers import exit_with_error
from quartet_trainer.rank_info import RankInfo

log = logging.getLogger(__name__)

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# Followers wait this long for a command. The lifeline or the rendezvous detects a dead rank.
_IDLE_TIMEOUT = timedelta(days=3650)


@dataclass(frozen=True)
class Command:
    """Holds a request from trainer.proto. Without a request, it unloads the model."""

    request: Message | None
    batch: Batch | None = None
    trace: Mapping[str, str] = field(default_factory=carrier)


async def _wait_for_rank0(address: str, credentials: Credentials) -> None:
    async with Peer("trainer", address, credentials) as peer:
        await peer.connect(_COLLECTIVE_TIMEOUT.total_seconds(), ready=False)


def _open_store(rank_info: RankInfo) -> dist.Store:
    """Returns a store that lasts as long as the process, since groups are formed at any time."""
    rank, size, address = rank_info.rank, rank_info.size, rank_info.address
    if not address:
        return dist.FileStore(rank_info.file, size)
    credentials = Credentials.from_environment()
    log.info("rank %d of %d is waiting for the others at %s", rank, size, address)
    if rank:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _wait_for_rank0(address, credentials)).result()
    rendezvous = RendezvousStore(
        address,
        RANKS_TABLE,
        credentials,
        on_lost=lambda cause: exit_with_error(f"the ranks have lost each other ({cause})"),
    )
    rendezvous.wait_for_all("rank", rank, size, _COLLECTIVE_TIMEOUT)
    return rendezvous.store


class Ranks:
    def __init__(self, rank_info: RankInfo) -> None:
        rank, size = self.rank, self.size = rank_info.rank, rank_info.size
        local_rank = rank_info.local_rank
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(size))
        self.device = local_device()
        if self.device.type == "cuda":
            if local_rank >= (gpus := torch.cuda.device_count()):
                raise InputError(f"rank {rank} needs GPU {local_rank}, but {gpus} are visible")
            torch.cuda.set_device(self.device)
        store = _open_store(rank_info)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
        )
        self._commands = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self._results = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        self._saves = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        description = describe(self.device).SerializeToString()
        self.devices = [types_pb2.Device.FromString(data) for data in self._gather(description)]

    def _broadcast(self, array: np.ndarray, source: int = 0, group: Any = None) -> None:
        dist.broadcast(torch.from_numpy(array.view(np.uint8)), source, group or self._commands)

    def _broadcast_bytes(self, data: bytes, source: int = 0, group: Any = None) -> bytes:
        size = np.array([len(data)])
        self._broadcast(size, source, group)
        array = np.zeros(size[0], np.uint8)
        if self.rank == source:
            array[:] = np.frombuffer(data, np.uint8)
        self._broadcast(array, source, group)
        return array.tobytes()

    def _gather(self, data: bytes, group: Any = None) -> list[bytes]:
        return [self._broadcast_bytes(data, source, group) for source in range(self.size)]

    def gather_text(self, text: str) -> list[str]:
        """Returns each rank's text. All ranks call it."""
        return [data.decode() for data in self._gather(text.encode(), self._results)]

    def gather_in_background(self, data: bytes) -> list[bytes]:
        """Returns each rank's data. Only the thread that saves beside the commands may call it."""
        return self._gather(data, self._saves)

    def send_command(self, command: Command) -> None:
        if self.size == 1:
            return
        columns = command.batch.columns() if command.batch else {}
        header: dict[str, Any] = {
            "columns": {name: (array.dtype.str, len(array)) for name, array in columns.items()},
            "trace": command.trace,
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
            return Command(None, trace={})
        request = json_format.ParseDict(header["request"], getattr(trainer_pb2, header["type"])())
        return Command(request, Batch(**columns) if columns else None, header["trace"])

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raises any rank's InputError or DamagedError on all, since hosts may differ in files."""
        kinds = (InputError, DamagedError)
        failure: Exception | None = None
        try:
            yield
        except kinds as error:
            failure = error
        failed = torch.zeros(self.size, dtype=torch.long)
        if failure is not None:
            failed[self.rank] = 2 if isinstance(failure, DamagedError) else 1
        dist.all_reduce(failed, group=self._results)
        if failed.any():
            first = int(failed.nonzero()[0])
            message = self._broadcast_bytes(str(failure).encode(), first).decode()
            where = f"on the host of rank {first}, " if first else ""
            raise kinds[int(failed[first]) - 1](where + message) from failure

    def reduce_to_rank0(self, array: np.ndarray) -> None:
        """Leaves the sum over ranks in rank 0's array."""
        if self.size > 1:
            dist.reduce(torch.from_numpy(array), 0, group=self._results)
