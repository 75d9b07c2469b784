"""Buckets as broadcasts: NCCL between GPUs, gloo between CPUs.

The group is made directly, so it is separate from DeepSpeed's and from vLLM's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quartet.weights.link import JOIN_TIMEOUT, SLOTS, TIMEOUT


class _Member:
    def __init__(
        self, store: dist.Store, rank: int, receivers: int, capacity: int, device: torch.device
    ) -> None:
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, rank, receivers + 1, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, receivers + 1, JOIN_TIMEOUT)
        self._slots = torch.zeros((SLOTS, capacity), dtype=torch.uint8, device=device)
        # NCCL connects on first use. A broken link should fail now, not in the first update.
        self._broadcast(self._slots[0, :8]).wait()
        self._slots[0, 0].item()

    def _broadcast(self, bucket: Tensor) -> Any:
        options = dist.BroadcastOptions()
        options.timeout = TIMEOUT
        return self._group.broadcast([bucket], options)

    def _views(self, sizes: Sequence[int]) -> list[Tensor]:
        return [self._slots[position % SLOTS, :size] for position, size in enumerate(sizes)]

    def close(self) -> None:
        self._group.abort()


class Sender(_Member):
    def __init__(
        self, store: dist.Store, receivers: int, capacity: int, device: torch.device
    ) -> None:
        super().__init__(store, 0, receivers, capacity, device)

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        sending: list[Any] = []
        for bucket in self._views(sizes):
            if len(sending) == SLOTS:
                sending.pop(0).wait()
            yield bucket
            sending.append(self._broadcast(bucket))
        for work in sending:
            work.wait()


class Receiver(_Member):
    def __init__(
        self, store: dist.Store, index: int, receivers: int, capacity: int, device: torch.device
    ) -> None:
        super().__init__(store, index + 1, receivers, capacity, device)

    def buckets(self, sizes: Sequence[int]) -> Iterator[Tensor]:
        views = self._views(sizes)
        arriving = self._broadcast(views[0])
        for position, bucket in enumerate(views, 1):
            arriving.wait()
            if position < len(views):
                arriving = self._broadcast(views[position])
            yield bucket
