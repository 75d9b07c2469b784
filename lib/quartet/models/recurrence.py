"""Gated-delta layers over packed tokens, where several segments may continue one shared prompt.

A segment without a context starts from nothing. Any other starts from its context's final state and
last inputs to the convolution, and its gradient flows back through both.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from quartet.models.device import to_device
from quartet.models.gated_delta import Convolution, DeltaInputs, DeltaRule
from quartet.models.recurrence_blocks import ScanBlock, SpacedRow, output_rows, scan_blocks, select
from quartet.models.segments import Segment


def _joined(segments: Sequence[Segment]) -> list[Segment]:
    """Joins a prompt and its only response into one run, which needs no state handed over."""
    continuations = Counter(segment.context for segment in segments)
    joined: list[Segment] = []
    for segment in segments:
        if joined and joined[-1].span == segment.context and continuations[segment.context] == 1:
            joined[-1] = Segment(range(segment.context.start, segment.span.stop))
        else:
            joined.append(segment)
    return joined


class _Contexts:
    """Gathers the convolution's inputs that come before each segment."""

    def __init__(self, segments: Sequence[Segment], reach: int, device: torch.device) -> None:
        self.row = SpacedRow([len(segment.span) for segment in segments], reach, device)
        starts, stops = np.array([(s.context.start, s.context.stop) for s in segments]).T
        tokens = stops[:, None] + np.arange(-reach, 0)
        present = tokens >= starts[:, None]
        distinct = np.unique(tokens[present])
        # What a context is too short to give comes from a row of zeros, after the others.
        copies = np.where(present, distinct.searchsorted(tokens), len(distinct))
        self._shape = tokens.shape
        self._distinct, self._copies = (to_device(a.ravel(), device) for a in (distinct, copies))

    def inputs(self, x: Tensor) -> Tensor:
        # The gradients of a prompt's many copies are added in float32.
        distinct = F.pad(select(x, self._distinct).float(), (0, 0, 0, 1))
        return select(distinct, self._copies).to(x.dtype).view(*self._shape, x.shape[1])


class SegmentRecurrence:
    """`segments` cover the packed row in order. Each context is a segment that has none itself."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        segments = _joined([segment for segment in segments if segment.span])
        self._contexts = cache(partial(_Contexts, segments, device=device))
        roots = [segment.span for segment in segments if not segment.context]
        branches = [segment for segment in segments if segment.context]
        self._roots = scan_blocks(roots, device)
        self._branches = scan_blocks([branch.span for branch in branches], device)
        self._rows = output_rows([*self._roots, *self._branches], device)
        order = np.concatenate([block.indices for block in self._roots])
        positions = {roots[run]: position for position, run in enumerate(order)}
        origins = np.array([positions[branch.context] for branch in branches])
        self._origins = [to_device(origins[block.indices], device) for block in self._branches]

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        contexts = self._contexts(convolution.reach)
        return contexts.row.convolve(x, contexts.inputs(x), convolution)[0]

    def scan(self, layer: nn.Module, inputs: DeltaInputs, rule: DeltaRule) -> Tensor:
        roots = [_scan(block, rule, inputs) for block in self._roots]
        outputs = [output for output, _ in roots]
        final_states = torch.cat([state for _, state in roots])
        for block, origins in zip(self._branches, self._origins, strict=True):
            outputs.append(_scan(block, rule, inputs, final_states, origins)[0])
        return select(torch.cat(outputs), self._rows)


def _scan(
    block: ScanBlock,
    rule: DeltaRule,
    inputs: DeltaInputs,
    final_states: Tensor | None = None,
    origins: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Scans the block's runs, starting from `final_states[origins]` if those are given."""

    # A tensor in this closure would stay in memory even if the layer is recomputed.
    def run(final_states: Tensor | None, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        states = None if final_states is None or origins is None else select(final_states, origins)
        return block.scan(DeltaInputs(*tensors), states, rule)

    if block.keeps_activations or not torch.is_grad_enabled():
        return run(final_states, *inputs)
    results: tuple[Tensor, Tensor] = checkpoint(
        run, final_states, *inputs, use_reentrant=False, preserve_rng_state=False
    )
    return results
