"""Where each tensor lies in the buckets of an update."""

import math
from collections.abc import Iterable
from typing import Self

import torch
from pydantic import BaseModel
from torch import Tensor

from quartet.errors import DamagedError

REFUSED = "weights refused"
_ALIGNMENT = 256  # This is also the size of a bucket's header: version, position and checksum.


class Entry(BaseModel, frozen=True):
    """Puts elements `start` to `stop` of a flattened tensor at `offset` bytes into a bucket."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int
    offset: int

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype = getattr(torch, self.dtype)
        assert isinstance(dtype, torch.dtype)
        return dtype

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.torch_dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + math.ceil(self.size / _ALIGNMENT) * _ALIGNMENT

    def in_bucket(self, bucket: Tensor) -> Tensor:
        return bucket[self.offset : self.offset + self.size].view(self.torch_dtype)

    def in_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1)[self.start : self.stop]


class Manifest(BaseModel, frozen=True):
    buckets: list[list[Entry]]

    @classmethod
    def plan(cls, tensors: Iterable[tuple[str, torch.dtype, torch.Size]], limit: int) -> Self:
        """Fills buckets in order, with up to `limit` bytes. Only a larger tensor is divided."""
        buckets: list[list[Entry]] = []
        room = 0
        for name, dtype, shape in tensors:
            count, per_bucket = math.prod(shape), limit // dtype.itemsize
            for start in range(0, count or 1, per_bucket):
                stop = min(count, start + per_bucket)
                if not buckets or count * dtype.itemsize > room:
                    buckets.append([])
                entry = Entry(
                    name=name,
                    dtype=str(dtype).removeprefix("torch."),
                    shape=shape,
                    start=start,
                    stop=stop,
                    offset=buckets[-1][-1].end if buckets[-1] else _ALIGNMENT,
                )
                buckets[-1].append(entry)
                room = 0 if start else limit + _ALIGNMENT - entry.end
        return cls(buckets=buckets)

    @property
    def names(self) -> list[tuple[str, ...]]:
        """Returns each bucket's tensor names. A divided tensor's buckets hold nothing else."""
        return [tuple(entry.name for entry in entries) for entries in self.buckets]

    @property
    def sizes(self) -> list[int]:
        return [entries[-1].end for entries in self.buckets]

    def check_fits(self, tensors: dict[str, Tensor]) -> None:
        """Refuses weights that would leave a tensor of the receiving model stale."""
        sent = {(entry.name, entry.shape) for entries in self.buckets for entry in entries}
        if odd := sent ^ {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}:
            raise DamagedError(f"{REFUSED}: the trainer holds another model; see {min(odd)[0]}")


def _header(bucket: Tensor, version: int, position: int) -> Tensor:
    checksum = bucket[_ALIGNMENT:].view(torch.int64).sum()
    return torch.cat([checksum.new_tensor([version, position]), checksum[None]])


def seal(bucket: Tensor, version: int, position: int) -> None:
    bucket[:24].view(torch.int64).copy_(_header(bucket, version, position))


def verify(bucket: Tensor, version: int, position: int) -> None:
    actual = bucket[:24].view(torch.int64).tolist()
    expected = _header(bucket, version, position).tolist()
    if actual != expected:
        raise DamagedError(
            f"{REFUSED}: a bucket has the version, position and checksum {actual}, not {expected}"
        )
