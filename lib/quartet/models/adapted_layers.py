"""The forward passes of adapted layers. In 16 bits, peft's would round most of an adapter away.

A linear layer in a block is peft's. Any other keeps its class, which the rest of the code relies
on, and holds the two matrices beside its weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from quartet.models.compilation import compiled
from quartet.models.rounding import round_stochastically, rounding_noise

# These suffixes on a weight's name mark its two matrices.
DOWN_SUFFIX, UP_SUFFIX = "_down", "_up"
# Experts are adapted a few at a time, since the sum is formed in float32.
_CHUNK_ELEMENTS = 1 << 26


@compiled
def _add_and_round(base: Tensor, change: Tensor, noise: Tensor) -> Tensor:
    return round_stochastically(base.float().add_(change), noise, base.dtype)


class _UnbiasedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, change: Tensor, noise: Tensor) -> Tensor:
        return _add_and_round(base.detach(), change.detach(), noise)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient, None


class _Adder:
    """Adds a small change without bias.

    Each place on the last axes keeps its random number, so that a sampler, a trainer and a
    recomputation agree.
    """

    def __init__(self, name: str, axes: int = 1) -> None:
        self._name, self._axes = name, axes
        self._noise: Tensor | None = None

    def __call__(self, base: Tensor, change: Tensor) -> Tensor:
        if base.dtype == torch.float32:
            # The decoder's probes run a 16-bit model in float32.
            return base + change
        if self._noise is None:
            shape = base.shape[-self._axes :]
            self._noise = rounding_noise(shape, base.dtype, self._name).to(base.device)
        total: Tensor = _UnbiasedSum.apply(base, change, self._noise)  # type: ignore[no-untyped-call]
        return total


class LinearForward:
    """Runs one of peft's linear layers."""

    def __init__(self, layer: Any, name: str) -> None:
        self._layer, self._add = layer, _Adder(name)

    def __call__(self, x: Tensor) -> Tensor:
        layer = self._layer
        base: Tensor = layer.base_layer(x)
        if layer.disable_adapters:
            return base
        inner = layer.lora_A.default(layer.lora_dropout.default(x)) * layer.scaling["default"]
        return self._add(base, layer.lora_B.default(inner))


def factors_of(layer: Any, down: Tensor, up: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Returns two stacks whose product has the weight's layout, from matrices that have peft's."""
    right, left = down.unflatten(0, (-1, rank)), up.unflatten(1, (rank, -1)).permute(2, 0, 1)
    return (right.mT, left.mT) if getattr(layer, "is_transposed", False) else (left, right)


class WeightForward:
    """Runs a layer that reads its weight directly, such as experts, with a changed copy of it."""

    def __init__(self, layer: nn.Module, name: str, rank: int, scale: float) -> None:
        self._layer, self._key = layer, name.rpartition(".")[2]
        self._forward: Callable[..., Any] = layer.forward
        self._rank, self._scale, self._add = rank, scale, _Adder(name, axes=2)

    def _weight(self) -> Tensor:
        layer = self._layer
        weight, down, up = (getattr(layer, self._key + end) for end in ("", DOWN_SUFFIX, UP_SUFFIX))
        stacks = weight.view(-1, *weight.shape[-2:]), *factors_of(layer, down, up, self._rank)
        count = max(1, _CHUNK_ELEMENTS // stacks[0][0].numel())
        chunks = zip(*(stack.split(count) for stack in stacks), strict=True)
        parts = [self._add(base, left * self._scale @ right) for base, left, right in chunks]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(weight.shape)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # A plain attribute hides the parameter of the same name.
        vars(self._layer)[self._key] = self._weight()
        try:
            return self._forward(*arguments, **options)
        finally:
            del vars(self._layer)[self._key]


class EmbeddingForward:
    def __init__(self, layer: Any, name: str, scale: float) -> None:
        self._layer, self._forward, self._scale, self._add = (
            layer,
            layer.forward,
            scale,
            _Adder(name),
        )

    def __call__(self, ids: Tensor) -> Tensor:
        layer = self._layer
        change = F.embedding(ids, layer.weight_up) * self._scale @ layer.weight_down
        factor = getattr(layer, "embed_scale", 1)
        factor = factor.to(layer.weight.dtype) if isinstance(factor, Tensor) else factor
        return self._add(self._forward(ids), change * factor)


def output_forward(layer: Any, x: Tensor) -> Tensor:
    """Runs an adapted output layer for transformers. `OutputHead` has a pass of its own."""
    change = F.linear(F.linear(x, layer.weight_down) * layer.change_scale, layer.weight_up)
    return F.linear(x, layer.weight, layer.bias) + change
