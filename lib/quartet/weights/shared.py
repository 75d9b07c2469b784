"""Buckets in memory that both ends map, for ends on one device, where NCCL refuses to run."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed import Store

from quartet.errors import QuartetError
from quartet.models.device import shared_memory_folder
from quartet.weights.link import SLOTS


def _settle(slots: Tensor) -> None:
    """The other process cannot see this one's stream, so finish with the slot before saying so."""
    if slots.is_cuda:
        torch.cuda.current_stream(slots.device).synchronize()


class _Signals:
    """A counted signal in each direction between the sender and one receiver."""

    def __init__(self, store: Store, outgoing: str, incoming: str) -> None:
        self._store = store
        self._outgoing = (f"{outgoing}/{number}" for number in itertools.count())
        self._incoming = (f"{incoming}/{number}" for number in itertools.count())

    def give(self) -> None:
        self._store.set(next(self._outgoing), "")

    def wait(self) -> None:
        key = next(self._incoming)
        self._store.wait([key])
        self._store.delete_key(key)


class Sender:
    def __init__(self, store: Store, receivers: int, capacity: int, device: torch.device) -> None:
        self._store = store
        self._receivers = [_Signals(store, f"full/{i}", f"done/{i}") for i in range(receivers)]
        share = self._share_gpu if device.type == "cuda" else self._share_file
        self._slots = share(SLOTS * capacity, device).view(SLOTS, capacity)

    def _share_gpu(self, size: int, device: torch.device) -> Tensor:
        memory = torch.zeros(size, dtype=torch.uint8, device=device)
        for index in range(len(self._receivers)):
            # Each handle counts one reference. The device's index differs between processes.
            _, *handle = memory.untyped_storage()._share_cuda_()
            fields = [field.hex() if isinstance(field, bytes) else field for field in handle]
            self._store.set(f"memory/{index}", json.dumps(fields))
        self._await_receivers()
        return memory

    def _share_file(self, size: int, device: torch.device) -> Tensor:
        # The name goes once all have mapped the file, so that no death can leave it behind.
        with tempfile.NamedTemporaryFile(prefix="quartet-", dir=shared_memory_folder()) as file:
            space = os.statvfs(file.name)
            if space.f_bavail * space.f_frsize < size:
                raise QuartetError(
                    f"sharing weights needs {size >> 20} MiB free in {shared_memory_folder()}; "
                    'make room there, or set weights.transport = "collective"'
                )
            memory = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
            for index in range(len(self._receivers)):
                self._store.set(f"memory/{index}", json.dumps(file.name))
            self._await_receivers()
        return memory

    def _await_receivers(self) -> None:
        for receiver in self._receivers:
            receiver.wait()

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        for position, size in enumerate(sizes):
            if position >= SLOTS:
                self._await_receivers()
            yield self._slots[position % SLOTS, :size]
            _settle(self._slots)
            for receiver in self._receivers:
                receiver.give()
        for _ in sizes[:SLOTS]:
            self._await_receivers()

    def close(self) -> None:
        del self._slots


class Receiver:
    def __init__(
        self, store: Store, index: int, receivers: int, capacity: int, device: torch.device
    ) -> None:
        self._sender = _Signals(store, f"done/{index}", f"full/{index}")
        source = json.loads(store.get(f"memory/{index}"))
        if device.type == "cuda":
            handle = [bytes.fromhex(field) if isinstance(field, str) else field for field in source]
            memory = torch.empty(0, dtype=torch.uint8, device=device)
            memory.set_(torch.UntypedStorage._new_shared_cuda(memory.device.index, *handle))
        else:
            memory = torch.from_file(source, shared=True, size=SLOTS * capacity, dtype=torch.uint8)
        self._slots = memory[: SLOTS * capacity].view(SLOTS, capacity)
        self._sender.give()

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        for position, size in enumerate(sizes):
            self._sender.wait()
            yield self._slots[position % SLOTS, :size]
            _settle(self._slots)
            self._sender.give()

    def close(self) -> None:
        del self._slots
