"""Buckets as broadcasts: NCCL between GPUs, gloo between CPUs.

The group is made directly, so it is separate from DeepSpeed's and from vLLM's.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quartet.errors import QuartetError
from quartet.weights.link import JOIN_TIMEOUT, SLOTS, TIMEOUT
from quartet.weights.rendezvous_store import RendezvousStore

_POLL_SECONDS = 0.0002
# torch reads this when a group is made. By default, any NCCL error ends the process.
_ON_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# gloo cannot break a broadcast off, and would wait for it on being collected.
_abandoned: list[tuple[Any, list[Any]]] = []


def _make_group(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    if device.type != "cuda":
        return dist.ProcessGroupGloo(store, rank, size, JOIN_TIMEOUT)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    usual, os.environ[_ON_ERROR] = os.environ.get(_ON_ERROR, "3"), "0"
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)
    finally:
        os.environ[_ON_ERROR] = usual


class _Peer:
    """The sender has rank 0 in the group, and the receivers follow it."""

    def __init__(
        self, rendezvous: RendezvousStore, rank: int, size: int, capacity: int, device: torch.device
    ) -> None:
        self._rendezvous = rendezvous
        self._pending: list[Any] = []
        self._slots = torch.zeros((SLOTS, capacity), dtype=torch.uint8, device=device)
        self._group = rendezvous.run(lambda: _make_group(rendezvous.store, rank, size, device))
        # NCCL connects on first use. A broken link should fail now, not in the first update.
        try:
            rendezvous.run(lambda: self._broadcast(self._slots[0, :8]))
        except Exception:
            self.close()
            raise
        self._finish_oldest()

    def _finish_oldest(self) -> None:
        work = self._pending[0]
        try:
            self._rendezvous.wait(work.is_completed, "a peer", pause=_POLL_SECONDS)
            self._pending.pop(0).wait()
        except Exception:
            # Under NCCL this frees the GPU from a kernel that would spin for ever.
            self.close()
            raise

    def _broadcast(self, bucket: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.timeout = TIMEOUT
        if self._group is None:
            raise QuartetError("the route for weights has been closed")
        self._pending.append(self._group.broadcast([bucket], options))

    def _views(self, sizes: Sequence[int]) -> list[Tensor]:
        if self._group is None:
            raise QuartetError("the route for weights has been closed")
        return [self._slots[position % SLOTS, :size] for position, size in enumerate(sizes)]

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.abort()
            _abandoned[:] = [
                (stale, works)
                for stale, works in [*_abandoned, (group, self._pending)]
                if not (self._slots.is_cuda or all(work.is_completed() for work in works))
            ]
            self._slots = self._slots.new_empty((SLOTS, 0))


class Sender(_Peer):
    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        for bucket in self._views(sizes):
            if len(self._pending) == SLOTS:
                self._finish_oldest()
            yield bucket
            self._broadcast(bucket)
        while self._pending:
            self._finish_oldest()


class Receiver(_Peer):
    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        views = self._views(sizes)
        self._broadcast(views[0])
        for position, bucket in enumerate(views, 1):
            self._finish_oldest()
            if position < len(views):
                self._broadcast(views[position])
            yield bucket
