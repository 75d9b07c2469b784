"""Running a 16-bit model in float32, without a float32 copy of it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_HALVES = (torch.bfloat16, torch.float16)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


class Float32Activations(TorchDispatchMode):
    """Embeddings come out in float32, and an operation on a float32 tensor stays in float32.

    Each weight is widened only for the operation that uses it. Operations on weights alone, such
    as ZeRO-3's gathering, are left as they are.
    """

    def __init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.embedding.default:
            return _widen(op(*args, **kwargs))
        if op.namespace == "aten" and not op._schema.is_mutable:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            if any(tensor.dtype == torch.float32 for tensor in tensors):
                args, kwargs = tree_map(_widen, (args, kwargs))
        return op(*args, **kwargs)
