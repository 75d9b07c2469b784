"""Gives a process's float32 matrix products to oneDNN, on a CPU with AVX-512.

torch gives them to MKL, which leaves half of such an AMD core unused. Replacing the three kernels
reaches every kind of layer, forward and backward. The choice follows the CPU and the shapes,
never a timing, so that a run repeats bit for bit.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

SUITS_THIS_CPU = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LARGE_OPERAND = 1 << 16  # Below this, compiling a kernel costs more than it saves.
_BLOCK = 1 << 21  # A temporary has at most about this many elements.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias`. The weight may be column-major; such an `x` is copied."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


def _suits(a: Tensor, b: Tensor) -> bool:
    """Returns whether oneDNN should compute `a @ b`. torch takes the rest, and reports errors."""
    return (
        a.dtype == b.dtype == torch.float32
        and a.ndim == b.ndim == 2
        and a.shape[1] == len(b)
        and max(a.numel(), b.numel()) >= _LARGE_OPERAND
        and min(a.numel(), b.numel()) > 0
        and (b.is_contiguous() or b.T.is_contiguous())
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    rows, inner = a.shape
    if a.is_contiguous() or a.numel() <= 2 * _BLOCK or inner < rows or not b.is_contiguous():
        return _linear(a, b.T)
    # Here `a` is the gradient of column-major logits, which is too large to copy whole.
    size = max(256, _BLOCK // rows)
    parts = map(_linear, a.split(size, dim=1), b.T.split(size, dim=1))
    return functools.reduce(Tensor.add_, parts)


@functools.cache
def take_over_products() -> torch.library.Library:
    """Replaces the kernels. They stay while the returned library lives, so it is cached."""
    names = ("mm", "addmm", "addmm_")
    plain = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in names}

    def mm(keys: Any, a: Tensor, b: Tensor) -> Any:
        return _product(a, b) if _suits(a, b) else plain["mm"].call_boxed(keys, a, b)

    def addmm(keys: Any, bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Any:
        if not factors and _suits(a, b) and bias.shape == b.shape[1:] and bias.dtype == b.dtype:
            return _linear(a, b.T, bias.contiguous())
        return plain["addmm"].call_boxed(keys, bias, a, b, **factors)

    def addmm_(keys: Any, total: Tensor, a: Tensor, b: Tensor, **factors: float) -> Any:
        simple = factors in ({}, {"beta": 0}) and total.dtype == b.dtype
        if not (simple and _suits(a, b) and total.shape == (len(a), b.shape[1])):
            return plain["addmm_"].call_boxed(keys, total, a, b, **factors)
        size = max(256, _BLOCK // b.shape[1])
        for block, rows in zip(total.split(size), a.split(size), strict=True):
            (block.copy_ if factors else block.add_)(_linear(rows, b.T))
        return total

    library = torch.library.Library("aten", "IMPL")
    if SUITS_THIS_CPU:
        with warnings.catch_warnings(action="ignore"):  # torch warns of a replaced kernel.
            for kernel in (mm, addmm, addmm_):
                library.impl(kernel.__name__, kernel, "CPU", with_keyset=True)
    return library
