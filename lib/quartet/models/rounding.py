"""Stochastic rounding to 16 bits, for adding a small change to numbers that already have 16 bits.

Rounding to the nearest would give the old number back whenever the change is below half its last
place, which in bfloat16 is 0.2 to 0.4% of it. Most of a LoRA update is that small.
"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

# Each type lacks this many of float32's bits.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_NAN_BITS = 0x7FC00000


def rounding_noise(shape: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    """Returns the random numbers for `round_stochastically`, which depend only on the name."""
    random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(1 << _DROPPED_BITS[dtype], shape, generator=random, dtype=torch.int32)


def round_stochastically(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Each float32 becomes one of its two neighbours in `dtype`, and is on average unchanged.

    A number that `dtype` holds exactly stays as it is. Below 6e-5, float16 rounds to the nearest.
    """
    # A GPU's NaN is the largest int32, and would wrap around to zero.
    bits = values.view(torch.int32).clamp(max=_NAN_BITS).add_(noise)
    rounded = bits.bitwise_and_(-1 << _DROPPED_BITS[dtype]).view(torch.float32)
    return rounded.to(dtype)


def round_weight(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if dtype not in _DROPPED_BITS:
        return weight.to(dtype)
    return round_stochastically(weight, rounding_noise(weight.shape, dtype, name), dtype)
