"""The states of gated-delta layers, which have the same size for a sequence of any length.

Each running sequence has a row in every layer's tensors. The rows in use are the first ones, so a
decode step updates them in place.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from quartet.models.device import to_device
from quartet.models.gated_delta import Convolution, DeltaInputs, DeltaRule, step_in_place
from quartet.models.recurrence_blocks import SpacedRow, output_rows, scan_blocks
from quartet_rollout.torch_engine.prefixes import States
from quartet_rollout.torch_engine.sequences import SampledSequence


class RecurrentCache:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # A convolution has its last inputs, [rows, reach, channels]. A layer has its states in
        # float32, [rows, heads, key size, value size]. Other models leave this empty.
        self.layers: dict[nn.Module, Tensor] = {}
        self.rows: dict[SampledSequence, int] = {}
        self.capacity = 0
        self._end = 0  # No row from this one on is in use.

    @property
    def bytes_per_row(self) -> int:
        return sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in self.layers.values())

    def of(self, layer: nn.Module, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if layer not in self.layers:
            self.layers[layer] = torch.zeros(self.capacity, *shape, dtype=dtype, device=self.device)
        return self.layers[layer]

    def resize(self, capacity: int) -> None:
        kept, self.capacity = min(capacity, self.capacity), capacity
        for layer, old in self.layers.items():
            self.layers[layer] = old.new_zeros(capacity, *old.shape[1:])
            self.layers[layer][:kept] = old[:kept]
            # Otherwise the allocator would withhold the old states from the GPU's other processes.
            torch.cuda.empty_cache()

    def add(self, sequences: Sequence[SampledSequence]) -> None:
        """Gives each sequence a row with a state of zeros."""
        first, self._end = self._end, self._end + len(sequences)
        self.rows.update((sequence, row) for row, sequence in enumerate(sequences, first))
        for tensor in self.layers.values():
            tensor[first : self._end].zero_()

    def remove(self, sequences: Sequence[SampledSequence]) -> None:
        for sequence in sequences:
            del self.rows[sequence]

    def compact(self) -> None:
        """Moves the last sequences into the rows that finished sequences have left."""
        if self._end > len(self.rows):
            self._end = len(self.rows)
            free = sorted(set(range(self._end)) - set(self.rows.values()))
            moving = [sequence for sequence, row in self.rows.items() if row >= self._end]
            self.copy([(self.rows[s], row) for s, row in zip(moving, free, strict=True)])
            self.rows.update(zip(moving, free, strict=True))

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies the first row of each pair over the second."""
        if pairs and self.layers:
            read, written = to_device(np.array(pairs).T, self.device)
            for tensor in self.layers.values():
                tensor[written] = tensor[read]

    def read(self, sequence: SampledSequence) -> States:
        row = self.rows[sequence]
        return {layer: [tensor[row].clone()] for layer, tensor in self.layers.items()}

    def write(self, sequence: SampledSequence, states: States) -> None:
        for layer, tensor in self.layers.items():
            tensor[self.rows[sequence]] = states[layer][0]


class PrefillRecurrence:
    """Continues each run of packed tokens from its cache row, and stores its final state there."""

    def __init__(self, cache: RecurrentCache, lengths: Sequence[int], rows: Sequence[int]) -> None:
        self._cache, device = cache, cache.device
        self._rows = to_device(np.array(rows), device)
        self._spaced = functools.cache(functools.partial(SpacedRow, lengths))
        ends = np.cumsum(lengths).tolist()
        runs = [range(end - length, end) for end, length in zip(ends, lengths, strict=True)]
        self._blocks = scan_blocks(runs, device)
        self._block_rows = [to_device(np.array(rows)[b.indices], device) for b in self._blocks]
        self._output_rows = output_rows(self._blocks, device)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        spaced = self._spaced(convolution.reach, x.device)
        last = self._cache.of(convolution.module, (convolution.reach, x.shape[1]), x.dtype)
        output, last[self._rows] = spaced.convolve(x, last[self._rows], convolution)
        return output

    def scan(self, layer: nn.Module, inputs: DeltaInputs, rule: DeltaRule) -> Tensor:
        _, heads, value_size = inputs.v.shape
        states = self._cache.of(layer, (heads, inputs.k.shape[2], value_size), torch.float32)
        outputs = []
        for block, rows in zip(self._blocks, self._block_rows, strict=True):
            output, states[rows] = block.scan(inputs, states[rows], rule)
            outputs.append(output)
        return torch.cat(outputs)[self._output_rows]


@dataclass(frozen=True)
class DecodeRecurrence:
    """Advances each running sequence by one token, without waiting for the device."""

    cache: RecurrentCache
    height: int  # The step reads this many rows.
    rows: Tensor  # [tokens], like `advances`
    advances: Tensor  # Where this is false, the token leaves its row unchanged.

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        last, reach = self.cache.layers[convolution.module], convolution.reach
        window = torch.cat([last[self.rows], x[:, None]], 1)
        last[self.rows] = torch.where(self.advances[:, None, None], window[:, 1:], window[:, :-1])
        return convolution.apply(window.flatten(0, 1))[reach :: reach + 1]

    def scan(self, layer: nn.Module, inputs: DeltaInputs, rule: DeltaRule) -> Tensor:
        def by_row(tensor: Tensor) -> Tensor:
            grid = tensor.new_zeros(self.height, *tensor.shape[1:])
            grid[self.rows] = tensor
            return grid

        gates = (gate * self.advances[:, None] for gate in (inputs.log_decay, inputs.rate))
        gridded = DeltaInputs(*map(by_row, (inputs.q, inputs.k, inputs.v, *gates)))
        return step_in_place(gridded, self.cache.layers[layer][: self.height])[self.rows]
