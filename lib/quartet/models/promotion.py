"""Running a 16-bit model in float32, without a float32 copy of it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_HALVES = (torch.bfloat16, torch.float16)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _keeps_its_arguments(function: Any) -> bool:
    """A write has to reach the tensor itself, and another library's kernel chooses its types."""
    name = function.__name__
    writes = name in ("__set__", "__setitem__") or (name.endswith("_") and name[-2] != "_")
    return writes or getattr(function, "namespace", "aten") != "aten"


class Float32Activations(TorchFunctionMode):
    """Embeddings come out in float32, and an operation on a float32 tensor stays in float32.

    Each weight is widened only for the operation that uses it. Operations on weights alone, such
    as ZeRO-3's gathering, are left as they are.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding:
            return _widen(function(*args, **kwargs))
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if any(t.dtype == torch.float32 for t in tensors) and not _keeps_its_arguments(function):
            args, kwargs = tree_map(_widen, (args, kwargs))
        return function(*args, **kwargs)
