"""The calls of a convolution and of the delta rule that together cover runs of a packed row.

Neither kernel is told where a run ends, so nothing depends on its honouring that. For the
convolution, each run gets the inputs that precede it put in front. For the delta rule, each run is
a sequence of a batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quartet.attention_limits import BLOCK_STATES, KEPT_TOKENS_PER_STATE, SCAN_CHUNKS, SCAN_TOKENS
from quartet.models.device import to_device
from quartet.models.gated_delta import Convolution, DeltaInputs, DeltaRule


def select(tensor: Tensor, index: Tensor) -> Tensor:
    """Returns rows of the tensor, which may be on another GPU than the index."""
    return tensor.index_select(0, index.to(tensor.device))


class SpacedRow:
    """Lays out the runs of a packed row in order, each with `reach` spare rows before it."""

    def __init__(self, lengths: Sequence[int], reach: int, device: torch.device) -> None:
        tokens, runs = sum(lengths), np.arange(len(lengths))
        rows = np.arange(tokens) + reach * np.repeat(runs + 1, lengths)
        after = (np.cumsum(lengths) + reach * runs)[:, None] + np.arange(reach)
        before = after - np.array(lengths)[:, None]
        self._sources = to_device(np.concatenate([rows, before.ravel()]).argsort(), device)
        self._rows, self._after = to_device(rows, device), to_device(after.ravel(), device)

    def convolve(self, x: Tensor, before: Tensor, by: Convolution) -> tuple[Tensor, Tensor]:
        """Returns the output and each run's last inputs: [runs, reach, channels], like `before`."""
        spaced = select(torch.cat([x, before.flatten(0, 1)]), self._sources)
        return select(by.apply(spaced), self._rows), select(spaced, self._after).view_as(before)


class ScanBlock:
    """Takes runs through the delta rule side by side, a stretch of their tokens at a time.

    They are sorted by length, and those that have ended are left out of the next stretch. Padding
    repeats a run's last token, with gates that leave its state alone.
    """

    def __init__(self, runs: Sequence[range], indices: np.ndarray, device: torch.device) -> None:
        self.indices = indices  # These select the block's runs from `runs`.
        starts, lengths = np.array([(runs[i].start, len(runs[i])) for i in indices]).T[:, :, None]
        self._stretches: list[tuple[int, int, int]] = []  # Each is (runs, width, chunk length).
        tokens, padding, done = [], [], 0
        while count := int((lengths > done).sum()):
            # A stretch lasts until a quarter of its runs have ended.
            width = min(SCAN_TOKENS, int(lengths[count - 1 - count // 4, 0]) - done)
            chunk = next((size for size in SCAN_CHUNKS if size >= width), SCAN_CHUNKS[-1])
            positions = done + np.arange(width + -width % chunk)
            tokens.append((starts + np.minimum(positions, lengths - 1))[:count].ravel())
            padding.append((positions >= lengths)[:count].ravel())
            self._stretches.append((count, len(positions), chunk))
            done += len(positions)
        self.tokens = np.concatenate(tokens)  # This is the token of each row of the output.
        self._tokens = to_device(self.tokens, device)
        self._padding = to_device(np.concatenate(padding)[:, None], device)
        # The backward pass needs a state for each chunk, which is much where runs are short.
        states = sum(count * width // chunk for count, width, chunk in self._stretches)
        self.keeps_activations = states * KEPT_TOKENS_PER_STATE <= lengths.sum()

    def scan(
        self, inputs: DeltaInputs, states: Tensor | None, rule: DeltaRule
    ) -> tuple[Tensor, Tensor]:
        """Takes the whole row, and its runs' states. Returns outputs, and the final states."""
        q, k, v, *gates = (select(tensor, self._tokens) for tensor in inputs)
        gates = [gate.masked_fill(self._padding.to(gate.device), 0) for gate in gates]
        sizes = [count * width for count, width, _ in self._stretches]
        parts = zip(*(tensor.split(sizes) for tensor in (q, k, v, *gates)), strict=True)
        outputs, ended = [], []
        for (count, width, chunk), part in zip(self._stretches, parts, strict=True):
            if states is not None and count < len(states):
                ended.append(states[count:].clone())
                states = states[:count]
            stretch = DeltaInputs(*(tensor.unflatten(0, (count, width)) for tensor in part))
            output, states = rule(stretch, states, chunk)
            outputs.append(output.flatten(0, 1))
        assert states is not None
        return torch.cat(outputs), torch.cat([states, *reversed(ended)])


def scan_blocks(runs: Sequence[range], device: torch.device) -> list[ScanBlock]:
    order = np.argsort([-len(run) for run in runs], kind="stable")
    starts = range(0, len(runs), BLOCK_STATES)
    return [ScanBlock(runs, order[start : start + BLOCK_STATES], device) for start in starts]


def output_rows(blocks: Sequence[ScanBlock], device: torch.device) -> Tensor:
    """Returns each token's index in the blocks' outputs, where it precedes its padded copies."""
    _, rows = np.unique(np.concatenate([block.tokens for block in blocks]), return_index=True)
    return to_device(rows, device)
