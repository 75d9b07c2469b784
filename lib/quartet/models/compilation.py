"""Compiling small functions, so that a GPU runs each as one kernel in place of several.

Only functions of tensors are compiled, and never a module. ZeRO's hooks, adapters and quantized
layers therefore stay outside the compiler, and one graph serves every layer and every length.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from quartet.errors import is_device_error, summary

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

# Below this size, a call of compiled code costs more than its kernels save.
_MIN_ELEMENTS = 1 << 21

# This is not thread-local, since the backward pass recomputes layers on another thread.
_compiling = False


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Turns compilation on. It takes seconds, which only training earns back."""
    global _compiling
    before, _compiling = _compiling, True
    try:
        yield
    finally:
        _compiling = before


@functools.cache
def _can_compile(device: torch.device) -> bool:
    """Tries a compilation, since Triton needs a C compiler, headers and a writable folder."""
    if torch._dynamo.config.disable:
        return False
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=device))
    except Exception as error:
        if is_device_error(error):
            raise
        log.warning("training is slower, since torch cannot compile here: %s", summary(error))
        return False
    return True


def _is_worth_compiling(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.numel() >= _MIN_ELEMENTS


def compiled(function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """Under `compiling`, compiles the function if its first argument is large and on a GPU."""
    fused = functools.cache(lambda: torch.compile(function, dynamic=False))

    @functools.wraps(function)
    def run(first: Tensor, /, *args: Any, **kwargs: Any) -> R:
        if not (_compiling and _is_worth_compiling(first) and _can_compile(first.device)):
            return function(first, *args, **kwargs)
        for tensor in (first, *args):
            if isinstance(tensor, Tensor):
                # A last axis is one of the model's widths. The others may count tokens.
                torch._dynamo.maybe_mark_dynamic(tensor, list(range(max(1, tensor.ndim - 1))))
        return fused()(first, *args, **kwargs)

    return run
