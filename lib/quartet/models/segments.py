"""Causal attention over packed tokens, where several segments may continue one shared prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from quartet.batch import Offsets, offsets_of
from quartet.models.attention import LayerRules, additive_mask, masked_attention

_PIECE_QUERIES = 256
_BLOCK_SCORES = 1 << 21
_FREE_PADDING = 1 << 12


@dataclass(frozen=True)
class Segment:
    """Tokens `own` of the packed row, which come directly after the tokens `context`."""

    own: range
    context: range = range(0)

    @property
    def keys(self) -> Offsets:
        return np.concatenate([np.arange(run.start, run.stop) for run in (self.context, self.own)])


class _Block:
    """Pieces of segments that are alike enough to be padded to one shape for one call.

    A piece is its keys, in order of position, and how many of the last of them are its queries.
    """

    def __init__(self, pieces: Sequence[tuple[Offsets, int]], device: torch.device) -> None:
        lengths = np.array([len(keys) for keys, _ in pieces])[:, None]
        counts = np.array([count for _, count in pieces])[:, None]
        # Padding repeats the last token. As a key it lies in the future; as a query it is dropped.
        keys = np.stack([np.pad(k, (0, lengths.max() - len(k)), "edge") for k, _ in pieces])
        positions = np.minimum(lengths - counts + np.arange(counts.max()), lengths - 1)
        self.tokens = np.take_along_axis(keys, positions, axis=1)
        self._queries = torch.as_tensor(self.tokens, device=device)
        self._keys = torch.as_tensor(keys, device=device)
        self._positions = torch.as_tensor(positions, device=device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules) -> Tensor:
        if rules.window not in self._masks:
            keys = torch.arange(self._keys.shape[1], device=q.device)
            distance = self._positions[:, None, :, None] - keys
            visible = (distance >= 0) & (distance < (rules.window or len(keys)))
            self._masks[rules.window] = additive_mask(visible, q.dtype)
        q, k, v = _gather(q, self._queries), _gather(k, self._keys), _gather(v, self._keys)
        output = masked_attention(q, k, v, self._masks[rules.window], rules)
        return output.transpose(1, 2).flatten(0, 1)


def _gather(tensor: Tensor, index: Tensor) -> Tensor:
    return torch.unflatten(tensor.index_select(0, index.flatten()), 0, index.shape).transpose(1, 2)


def _alike(pieces: list[tuple[Offsets, int]]) -> Iterator[list[tuple[Offsets, int]]]:
    block: list[tuple[Offsets, int]] = []
    scores = height = 0
    for keys, count in sorted(pieces, key=lambda piece: (-len(piece[0]), -piece[1])):
        if block:
            padded = (len(block) + 1) * max(height, count) * len(block[0][0])
            if padded > min(_BLOCK_SCORES, 1.3 * (scores + count * len(keys)) + _FREE_PADDING):
                yield block
                block, scores, height = [], 0, 0
        block.append((keys, count))
        scores, height = scores + count * len(keys), max(height, count)
    yield block


class SegmentLayout:
    """`segments` cover the packed row in order. Keys beyond its end can be a context."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = segments
        self._device = device
        self._elsewhere: dict[torch.device, SegmentLayout] = {}
        self.read: Tensor | None = None  # if not all, the tokens whose final state is needed

    @property
    def positions(self) -> Tensor:
        runs = [len(s.context) + np.arange(len(s.own)) for s in self._segments]
        return torch.as_tensor(np.concatenate(runs), device=self._device)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Tensor:
        if q.device != self._device:
            # The model's layers are spread over several GPUs.
            if q.device not in self._elsewhere:
                self._elsewhere[q.device] = SegmentLayout(self._segments, q.device)
            return self._elsewhere[q.device].attend(layer, q, k, v, rules)
        if rules.softcap is None and _flash_attention_takes(q, v):
            return self._fused(q, k, v, rules)
        blocks, order = self._blocks
        return torch.cat([block.attend(q, k, v, rules) for block in blocks]).index_select(0, order)

    @cached_property
    def _blocks(self) -> tuple[list[_Block], Tensor]:
        pieces = []
        for segment in self._segments:
            keys = segment.keys
            for start in range(len(segment.context), len(keys), _PIECE_QUERIES):
                stop = min(start + _PIECE_QUERIES, len(keys))
                pieces.append((keys[:stop], stop - start))
        blocks = [_Block(alike, self._device) for alike in _alike(pieces)]
        tokens = np.concatenate([block.tokens.ravel() for block in blocks])
        _, first_copy = np.unique(tokens, return_index=True)
        return blocks, torch.as_tensor(first_copy, device=self._device)

    @cached_property
    def _varlen(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        keys = [segment.keys for segment in self._segments]
        query_counts = np.array([len(segment.own) for segment in self._segments])
        key_counts = np.array([len(index) for index in keys])
        return (
            torch.as_tensor(np.concatenate(keys), device=self._device),
            torch.as_tensor(offsets_of(query_counts), dtype=torch.int32, device=self._device),
            torch.as_tensor(offsets_of(key_counts), dtype=torch.int32, device=self._device),
            int(query_counts.max()),
            int(key_counts.max()),
        )

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules) -> Tensor:
        # FlashAttention aligns the last query with the last key, which is what a segment needs.
        keys, query_offsets, key_offsets, most_queries, most_keys = self._varlen
        output = varlen_attn(
            q,
            # By way of float32, in which the gradients of a prompt's many copies are then added.
            k.float().index_select(0, keys).to(k.dtype),
            v.float().index_select(0, keys).to(v.dtype),
            query_offsets,
            key_offsets,
            most_queries,
            most_keys,
            scale=rules.scale,
            window_size=(-1 if rules.window is None else rules.window - 1, 0),
            enable_gqa=q.shape[1] != k.shape[1],
        )
        assert isinstance(output, Tensor)
        return output


def _flash_attention_takes(q: Tensor, v: Tensor) -> bool:
    size = q.shape[-1]
    return (
        q.is_cuda
        and q.dtype != torch.float32
        and size == v.shape[-1]
        and size % 8 == 0
        and size <= 256
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )
