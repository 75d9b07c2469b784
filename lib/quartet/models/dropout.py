"""Dropout on an adapter's inputs. The model stays in eval mode, so that its own stays off."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


class AdapterDropout(nn.Module):
    """Drops nothing outside `dropping`."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share, self.is_active = share, False

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self._share, training=self.is_active)


@contextlib.contextmanager
def dropping(layers: Sequence[AdapterDropout], seed: int) -> Iterator[None]:
    """Must span a forward pass and its backward pass.

    Activation checkpointing restores torch's random state, so a recomputed layer drops the same.
    """
    if layers:
        torch.manual_seed(seed)
    for layer in layers:
        layer.is_active = True
    try:
        yield
    finally:
        for layer in layers:
            layer.is_active = False
