"""Sequence parallelism after DeepSpeed-Ulysses (arXiv 2309.14509).

Each rank takes a slice of a micro-batch's tokens through the layers. For attention, an all-to-all
gives each rank all tokens for some of the heads, so any layout and kernel works as on one rank.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quartet.models.attention import LayerRules, Layout


def _all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received


class _AllToAll(torch.autograd.Function):
    """Sends part i to rank i, and replaces it by what rank i sent."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_to_all(parts, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradients[0], ctx.group), None


class Ulysses:
    """Lays out this rank's slice of a row, whose length must be a multiple of the group's size."""

    def __init__(self, whole: Layout, tokens: int, group: dist.ProcessGroup) -> None:
        self._whole, self._group, self._size = whole, group, group.size()
        share = tokens // self._size
        self.local_slice = slice(group.rank() * share, (group.rank() + 1) * share)

    def _exchange(self, parts: Tensor) -> Tensor:
        received: Tensor = _AllToAll.apply(parts, self._group)  # type: ignore[no-untyped-call]
        return received

    def _by_heads(self, tensor: Tensor) -> Tensor:
        parts = torch.unflatten(tensor, 1, (self._size, -1)).transpose(0, 1)
        return self._exchange(parts).flatten(0, 1)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Tensor:
        if (heads := k.shape[1]) % self._size:
            k, v = (t.repeat_interleave(math.lcm(heads, self._size) // heads, 1) for t in (k, v))
        q, k, v = map(self._by_heads, (q, k, v))
        if rules.sinks is not None:
            rules = replace(rules, sinks=rules.sinks.chunk(self._size)[self._group.rank()])
        output = torch.unflatten(self._whole.attend(layer, q, k, v, rules), 0, (self._size, -1))
        return self._exchange(output).transpose(0, 1).flatten(1, 2)

    def rows(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Gathers the given rows of the whole sequence on every rank, from the ranks' slices.

        All ranks then compute the same loss, so each row's gradient is scaled by the group's size.
        """
        start, stop = self.local_slice.start, self.local_slice.stop
        here = ((start <= rows) & (rows < stop)).nonzero()[:, 0]
        local = hidden.new_zeros(len(rows), hidden.shape[1])
        local = local.index_copy(0, here, hidden.index_select(0, rows[here] - start))
        whole = local.detach().clone()
        dist.all_reduce(whole, group=self._group)
        return whole + (local - local.detach()) * self._size
