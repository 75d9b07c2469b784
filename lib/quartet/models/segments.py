"""Causal attention over packed tokens, where several segments may continue one shared prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quartet.attention_limits import KEPT_KEYS_PER_TOKEN, KEPT_SCORES
from quartet.batch import Offsets
from quartet.models.attention import LayerRules
from quartet.models.attention_blocks import (
    Block,
    FlashBlock,
    MaskedBlock,
    Piece,
    flash_attention_takes,
    flash_blocks,
    masked_blocks,
)
from quartet.models.device import to_device


@dataclass(frozen=True)
class Segment:
    """Describes the tokens `span` of the packed row, which directly follow the tokens `context`."""

    span: range
    context: range = range(0)

    @property
    def keys(self) -> Offsets:
        return np.concatenate([np.arange(run.start, run.stop) for run in (self.context, self.span)])


class _Blocks:
    """Attends over a whole row, in memory that grows no faster than its tokens."""

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, flash: bool, window: int | None
    ) -> None:
        pieces = [Piece(s.context, s.span, len(s.span)) for s in segments if s.span]
        kind, group = (FlashBlock, flash_blocks) if flash else (MaskedBlock, masked_blocks)
        self._blocks: list[Block] = [kind(part, device) for part in group(pieces, window)]
        tokens = np.concatenate([block.tokens for block in self._blocks])
        _, rows = np.unique(tokens, return_index=True)
        # Masked blocks give their rows in another order, and some of them twice.
        self._rows = None if flash else to_device(rows, device)
        self._keeps = (
            sum(block.keys for block in self._blocks) <= KEPT_KEYS_PER_TOKEN * len(rows)
            and sum(block.scores for block in self._blocks) <= KEPT_SCORES
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules) -> Tensor:
        training = torch.is_grad_enabled()
        if training:
            # The gradients of a prompt's many copies are then added in float32.
            k, v = k.float(), v.float()
        outputs = [
            checkpoint(
                block.attend, q, k, v, rules, False, use_reentrant=False, preserve_rng_state=False
            )
            if training and not self._keeps
            else block.attend(q, k, v, rules, self._keeps)
            for block in self._blocks
        ]
        output: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if self._rows is None else output.index_select(0, self._rows)


class SegmentLayout:
    """`segments` cover the packed row in order. Keys beyond its end can be a context."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = segments
        self._device = device
        self._blocks = cache(partial(_Blocks, segments))
        self.read: Tensor | None = None  # If set, only these tokens' final states are needed.

    @property
    def positions(self) -> Tensor:
        runs = [len(s.context) + np.arange(len(s.span)) for s in self._segments]
        return to_device(np.concatenate(runs), self._device)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Tensor:
        # Layers differ in their windows, and may be spread over several GPUs.
        blocks = self._blocks(q.device, flash_attention_takes(q, v, rules), rules.window)
        return blocks.attend(q, k, v, rules)
