"""Giving a device's memory back while another service has its turn."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage


class Parked:
    """Keeps tensors' bytes in host memory until `restore`.

    Each storage is emptied in place, so that views into it, such as DeepSpeed's, stay what they
    were. A tensor that is a mapped file stays, since its pages can be dropped anyway.
    """

    def __init__(self) -> None:
        self._copies: list[tuple[UntypedStorage, Tensor]] = []

    def add(self, tensors: Iterable[Tensor], device: torch.device) -> int:
        """Parks the tensors that are on this kind of device. Returns the bytes that were freed."""
        freed = 0
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor.device.type == device.type and storage.nbytes() and storage.resizable():
                freed += storage.nbytes()
                self._copies.append((storage, _bytes(storage).to("cpu", copy=True)))
                storage.resize_(0)
        torch.cuda.empty_cache()
        return freed

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies[-1]
            _bytes(storage.resize_(len(copy))).copy_(copy)
            self._copies.pop()


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def tensors_of(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields the parameters, and ZeRO-3's shards of them."""
    for parameter in parameters:
        yield from (parameter, getattr(parameter, "ds_tensor", parameter))
