"""Dropout on an adapter's inputs, whose masks follow from a seed."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


def seeded_generator(identity: str, device: torch.device | str = "cpu") -> torch.Generator:
    digest = hashlib.sha256(identity.encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:8]))


class SeededDropout(nn.Module):
    """Drops nothing outside `dropping`. Inside, every call draws the same mask."""

    def __init__(self, name: str, share: float) -> None:
        super().__init__()
        self._name, self._share = name, share
        self.seed: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.seed is None:
            return x
        random = seeded_generator(f"{self.seed}/{self._name}", x.device)
        kept = torch.rand(x.shape, generator=random, device=x.device) >= self._share
        return x * kept / (1 - self._share)


@contextlib.contextmanager
def dropping(layers: Sequence[SeededDropout], seed: str) -> Iterator[None]:
    """Must span a forward pass and its backward pass, which may run the layers again."""
    for layer in layers:
        layer.seed = seed
    try:
        yield
    finally:
        for layer in layers:
            layer.seed = None
