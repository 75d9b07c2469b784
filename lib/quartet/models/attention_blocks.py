"""The calls of an attention kernel that together cover a packed row.

Each call gets its own copy of the keys and values that its queries see, so a prompt is copied once
for each sample. A block is limited in size, which limits the copies that exist at one time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from quartet.attention_limits import BLOCK_KEYS, BLOCK_SCORES, PIECE_QUERIES, suits_flash_attention
from quartet.batch import Offsets, offsets_of
from quartet.models.attention import LayerRules, additive_mask, masked_attention
from quartet.models.compilation import compiled
from quartet.models.device import has_bfloat16_units, to_device
from quartet.models.packing import runs_within

_FREE_PADDING = 1 << 12


@dataclass(frozen=True)
class Piece:
    """Describes the last `queries` tokens of `span`, whose keys are `context` and then `span`."""

    context: range
    span: range
    queries: int

    @property
    def keys(self) -> int:
        return len(self.context) + len(self.span)

    def within(self, window: int | None) -> "Piece":
        """Returns the same queries, without the keys that are too far back for any of them."""
        unseen = max(0, self.keys - self.queries - (window or self.keys) + 1)
        span = self.span[max(0, unseen - len(self.context)) :]
        return Piece(self.context[unseen:], span, self.queries)


class Block(Protocol):
    tokens: Offsets  # This is the token of each row of the output.
    keys: int  # The block copies this many keys.
    scores: int  # Its mask has this many elements.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules, keep: bool) -> Tensor:
        """Takes the whole row, as [tokens, heads, head size]. With `keep`, it may keep its mask."""


def flash_attention_takes(q: Tensor, v: Tensor, rules: LayerRules) -> bool:
    """Returns whether FlashAttention applies. The GPUs with bfloat16 are those that have it."""
    return (
        q.dtype != torch.float32
        and has_bfloat16_units(q.device)
        and suits_flash_attention(q.shape[-1], v.shape[-1], capped=rules.softcap is not None)
    )


@compiled
def _copy_keys_and_values(k: Tensor, v: Tensor, index: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [tensor.index_select(0, index).to(dtype) for tensor in (k, v)]


class _FlashWithSinks(torch.autograd.Function):
    """A sink scales the output by the share of the softmax's sum that the keys have.

    torch gives that sum no gradient. But the kernel's backward pass computes the weights from the
    sum that it is given, so with the sink in the sum and in the output, its gradients are right.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, shape: Any, options: Any
    ) -> Tensor:
        output, of_keys, *random, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *shape, return_debug_mask=False, **options
        )
        log_sums = torch.logaddexp(of_keys, sinks[:, None])  # [heads, tokens]
        scaled: Tensor = output.mul_((of_keys - log_sums).exp().T[..., None])
        ctx.save_for_backward(q, k, v, scaled, log_sums, sinks, *random)
        ctx.shape, ctx.options = shape, options
        return scaled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sums, sinks, *random = ctx.saved_tensors
        gradient = gradients[0].contiguous()
        of_inputs = torch.ops.aten._flash_attention_backward(
            gradient, q, k, v, output, log_sums, *ctx.shape, *random, **ctx.options
        )
        along_output = (gradient.float() * output).sum(-1).T
        of_sinks = -((sinks[:, None] - log_sums).exp() * along_output).sum(1)
        return *of_inputs, of_sinks, None, None


class FlashBlock:
    """Runs neighbouring pieces in one call of FlashAttention's variable-length kernel."""

    scores = 0

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        self._queries = slice(pieces[0].span.stop - pieces[0].queries, pieces[-1].span.stop)
        self.tokens = np.arange(self._queries.start, self._queries.stop)
        runs = [np.arange(run.start, run.stop) for p in pieces for run in (p.context, p.span)]
        self._keys = to_device(np.concatenate(runs), device)
        self.keys = len(self._keys)
        counts = np.array([(piece.queries, piece.keys) for piece in pieces]).T
        self._offsets = [to_device(offsets_of(count), device, torch.int32) for count in counts]
        self._longest = counts.max(axis=1).tolist()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules, keep: bool) -> Tensor:
        # This is the kernel behind `varlen_attn`, whose arguments differ between torch's versions.
        # It aligns the last query with the last key, which is what a piece needs.
        inputs = q[self._queries], *_copy_keys_and_values(k, v, self._keys, q.dtype)
        dropout, is_causal = 0.0, rules.window is None
        shape = *self._offsets, *self._longest, dropout, is_causal
        options = {
            "scale": rules.scale,
            "window_size_left": -1 if rules.window is None else rules.window - 1,
            "window_size_right": 0,
        }
        output: Tensor
        if rules.sinks is None:
            kernel = torch.ops.aten._flash_attention_forward
            output = kernel(*inputs, *shape, return_debug_mask=False, **options)[0]
        else:
            output = _FlashWithSinks.apply(*inputs, rules.sinks, shape, options)  # type: ignore[no-untyped-call]
        return output


def flash_blocks(pieces: Sequence[Piece], window: int | None) -> Iterator[list[Piece]]:
    return runs_within(BLOCK_KEYS, (p.within(window) for p in pieces), lambda piece: piece.keys)


class MaskedBlock:
    """Pads pieces to one shape, and runs them in one call of attention with a mask.

    Padding repeats the last token. As a key it lies in the future; as a query it is dropped.
    """

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        columns = [(p.context.start, len(p.context), p.span.start, p.keys) for p in pieces]
        self._runs = to_device(np.array(columns).T[:, :, None], device)
        self._width = max(piece.keys for piece in pieces)
        ends = np.array([(piece.span.stop, piece.keys) for piece in pieces]).T[:, :, None]
        counts = np.array([piece.queries for piece in pieces])[:, None]
        tokens, positions = ends + np.minimum(np.arange(counts.max()) - counts, -1)
        self._queries, self._positions = to_device(np.stack([tokens, positions]), device)
        self.tokens = tokens.ravel()
        self.keys, self.scores = len(pieces) * self._width, tokens.size * self._width
        self._kept: tuple[Tensor, Tensor] | None = None

    def _keys_and_mask(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        context_start, context_length, span_start, length = self._runs
        positions = torch.arange(self._width, device=length.device)
        real = positions.minimum(length - 1)
        keys = real + torch.where(real < context_length, context_start, span_start - context_length)
        now = self._positions[:, None, :, None]
        visible = positions <= now
        if window is not None:
            visible &= positions > now - window
        return keys, additive_mask(visible, dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules, keep: bool) -> Tensor:
        keys, mask = prepared = self._kept or self._keys_and_mask(rules.window, q.dtype)
        if keep:
            self._kept = prepared
        k, v = _gather(k, keys).to(q.dtype), _gather(v, keys).to(q.dtype)
        output = masked_attention(_gather(q, self._queries), k, v, mask, rules)
        return output.transpose(1, 2).flatten(0, 1)


def _gather(tensor: Tensor, index: Tensor) -> Tensor:
    return torch.unflatten(tensor.index_select(0, index.flatten()), 0, index.shape).transpose(1, 2)


def masked_blocks(pieces: Sequence[Piece], window: int | None) -> Iterator[list[Piece]]:
    """Cuts the pieces into short ones, and groups those that need little padding."""
    short = [
        Piece(p.context, p.span[: start + PIECE_QUERIES], min(PIECE_QUERIES, len(p.span) - start))
        for p in pieces
        for start in range(len(p.span) - p.queries, len(p.span), PIECE_QUERIES)
    ]
    block: list[Piece] = []
    scores = height = 0
    for piece in sorted((p.within(window) for p in short), key=lambda p: (-p.keys, -p.queries)):
        if block:
            keys = (len(block) + 1) * block[0].keys
            max_scores = 1.3 * (scores + piece.queries * piece.keys) + _FREE_PADDING
            padded_scores = keys * max(height, piece.queries)
            if keys > BLOCK_KEYS or padded_scores > min(BLOCK_SCORES, max_scores):
                yield block
                block, scores, height = [], 0, 0
        block.append(piece)
        scores, height = scores + piece.queries * piece.keys, max(height, piece.queries)
    yield block
