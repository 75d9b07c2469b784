"""Counting the bytes of tensors."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {id(storage): storage for storage in (t.untyped_storage() for t in tensors)}


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made within it held at one time, on any device."""

    held = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in inputs:
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def _free(self, size):
        self.held -= size
