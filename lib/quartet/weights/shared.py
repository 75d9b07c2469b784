"""Buckets in shared memory, for peers on one device, where NCCL refuses to run.

A Unix socket hands over the memory and then carries one byte for each bucket that is full or done
with. A peer's death shows at once, and the host memory has no name that could be left behind.
"""

import json
import mmap
import os
import secrets
import select
import socket
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quartet.errors import QuartetError
from quartet.files import SHARED_MEMORY, memory_file
from quartet.weights.link import SLOTS, TIMEOUT
from quartet.weights.rendezvous_store import RendezvousStore


def _unix_socket() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.settimeout(TIMEOUT.total_seconds())
    return sock


def _ready(rendezvous: RendezvousStore, sock: socket.socket) -> socket.socket:
    """Waits until the socket can be read, and returns it."""
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    rendezvous.wait(lambda: poll.poll(50), "its peer")
    return sock


def _wait_for(rendezvous: RendezvousStore, peer: socket.socket) -> None:
    if not _ready(rendezvous, peer).recv(1):
        raise QuartetError("the peer on the route for weights has gone")


def _signal(peer: socket.socket, slots: Tensor) -> None:
    # The other process cannot see this one's stream, so finish with the slot before saying so.
    if slots.is_cuda:
        torch.cuda.current_stream(slots.device).synchronize()
    peer.send(b".")


def _map(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def _shareable_gpu_memory(size: int, device: torch.device) -> Tensor:
    """Allocates outside expandable segments, which only a process that may ptrace this can map."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


class Sender:
    def __init__(
        self, rendezvous: RendezvousStore, receivers: int, capacity: int, device: torch.device
    ) -> None:
        self._rendezvous = rendezvous
        path = SHARED_MEMORY / f"quartet-{secrets.token_hex(8)}"
        with _unix_socket() as listener:
            listener.bind(str(path))
            try:
                path.chmod(0o600)
                listener.listen(receivers)
                rendezvous.store.set("socket", str(path))
                self._peers = [_ready(rendezvous, listener).accept()[0] for _ in range(receivers)]
            finally:
                path.unlink()
        for peer in self._peers:
            peer.settimeout(TIMEOUT.total_seconds())
        share = self._share_gpu if device.type == "cuda" else self._share_file
        self._slots = share(SLOTS * capacity, device).view(SLOTS, capacity)

    def _share_gpu(self, size: int, device: torch.device) -> Tensor:
        memory = _shareable_gpu_memory(size, device)
        for peer in self._peers:
            # Each handle counts one reference. The device's index differs between processes.
            _, *handle = memory.untyped_storage()._share_cuda_()
            fields = [field.hex() if isinstance(field, bytes) else field for field in handle]
            peer.send(json.dumps(fields).encode())
        return memory

    def _share_file(self, size: int, device: torch.device) -> Tensor:
        with memory_file() as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise QuartetError(
                    f"sharing weights needs {size >> 20} MiB free in {SHARED_MEMORY}; "
                    'make room there, or set weights.transport = "collective"'
                ) from error
            for peer in self._peers:
                socket.send_fds(peer, [b"."], [file.fileno()])
            return _map(file.fileno())

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        for position, size in enumerate(sizes):
            if position >= SLOTS:
                self._wait_for_receivers()
            yield self._slots[position % SLOTS, :size]
            for peer in self._peers:
                _signal(peer, self._slots)
        for _ in range(min(SLOTS, len(sizes))):
            self._wait_for_receivers()

    def _wait_for_receivers(self) -> None:
        for peer in self._peers:
            _wait_for(self._rendezvous, peer)

    def close(self) -> None:
        for peer in self._peers:
            peer.close()


class Receiver:
    def __init__(self, rendezvous: RendezvousStore, capacity: int, device: torch.device) -> None:
        self._rendezvous, self._sender = rendezvous, _unix_socket()
        self._sender.connect(rendezvous.get("socket"))
        message, descriptors, _, _ = socket.recv_fds(_ready(rendezvous, self._sender), 4096, 1)
        if not message:
            raise QuartetError("the trainer could not share its memory; see its log")
        if device.type == "cuda":
            handle = [bytes.fromhex(f) if isinstance(f, str) else f for f in json.loads(message)]
            memory = torch.empty(0, dtype=torch.uint8, device=device)
            memory.set_(torch.UntypedStorage._new_shared_cuda(memory.device.index, *handle))
        else:
            memory = _map(descriptors[0])
            os.close(descriptors[0])
        self._slots = memory[: SLOTS * capacity].view(SLOTS, capacity)

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        for position, size in enumerate(sizes):
            _wait_for(self._rendezvous, self._sender)
            yield self._slots[position % SLOTS, :size]
            _signal(self._sender, self._slots)

    def close(self) -> None:
        self._sender.close()
