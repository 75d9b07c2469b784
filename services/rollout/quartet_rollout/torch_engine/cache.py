"""The KV cache. A group has one row: its prompt once, then its sequences' tokens as they come.

Decoding is bound by reading the cache. With a row per group, each step reads a prompt once for all
its sequences, in place, in a single attention call. A mask keeps the sequences apart.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from quartet.models.attention import LayerRules, additive_mask, masked_attention
from quartet.models.segments import SegmentLayout
from quartet_rollout.torch_engine.prefixes import States

PROMPT, _EMPTY = -1, -2


class KVCache:
    def __init__(self, device: torch.device) -> None:
        # Each layer has keys and values of shape [rows, heads, slots, head size].
        self.layers: dict[nn.Module, list[Tensor]] = {}
        # These are [rows, slots], and hold each slot's `owner_id` and its token's position.
        self.owners = torch.empty((0, 0), dtype=torch.long, device=device)
        self.positions = torch.empty_like(self.owners)

    @property
    def bytes_per_slot(self) -> int:
        tensors = [tensor for pair in self.layers.values() for tensor in pair]
        return sum(tensor.shape[1] * tensor.shape[3] * tensor.itemsize for tensor in tensors)

    def resize(self, rows: int, slots: int) -> None:
        """Changes the cache's shape, and keeps the contents that still fit."""
        kept_rows, kept_slots = min(rows, len(self.owners)), min(slots, self.owners.shape[1])

        def resized(old: Tensor, shape: tuple[int, ...], axis: int, fill: int) -> Tensor:
            new = old.new_full(shape, fill)
            new[:kept_rows].narrow(axis, 0, kept_slots).copy_(
                old[:kept_rows].narrow(axis, 0, kept_slots)
            )
            return new

        self.owners = resized(self.owners, (rows, slots), 1, _EMPTY)
        self.positions = resized(self.positions, (rows, slots), 1, 0)
        for pair in self.layers.values():
            pair[:] = [resized(t, (rows, t.shape[1], slots, t.shape[3]), 2, 0) for t in pair]
            # Otherwise the allocator would withhold the old cache from the GPU's other processes.
            torch.cuda.empty_cache()

    def clear(self, rows: range) -> None:
        self.owners[rows.start : rows.stop] = _EMPTY

    def assign(self, rows: Tensor, slots: Tensor, owners: Tensor, positions: Tensor) -> None:
        self.owners[rows, slots], self.positions[rows, slots] = owners, positions

    def compact(self, row: int, owner_ids: Sequence[int]) -> int:
        """Keeps only the tokens of the prompt and of these sequences. Returns their count."""
        kept = self._slots_of(row, owner_ids)
        for table in self.owners, self.positions:
            table[row, : len(kept)] = table[row, kept]
        self.owners[row, len(kept) :] = _EMPTY
        for pair in self.layers.values():
            for tensor in pair:
                tensor[row, :, : len(kept)] = tensor[row].index_select(1, kept)
        return len(kept)

    def _slots_of(self, row: int, owner_ids: Sequence[int]) -> Tensor:
        owners = torch.tensor([PROMPT, *owner_ids], device=self.owners.device)
        return (self.owners[row, :, None] == owners).any(1).nonzero()[:, 0]

    def move(self, source: int, target: int, slots: int) -> None:
        self.owners[target], self.positions[target] = self.owners[source], self.positions[source]
        for pair in self.layers.values():
            for tensor in pair:
                tensor[target, :, :slots] = tensor[source, :, :slots]

    def read(self, row: int, owner_id: int) -> States:
        """Returns a copy of the keys and values of the prompt and of one sequence."""
        slots = self._slots_of(row, [owner_id])
        return {
            layer: [tensor[row].transpose(0, 1).index_select(0, slots) for tensor in pair]
            for layer, pair in self.layers.items()
        }

    def write(self, layer: nn.Module, rows: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        if layer not in self.layers:
            height, width = self.owners.shape
            self.layers[layer] = [
                t.new_zeros(height, t.shape[1], width, t.shape[2]) for t in (k, v)
            ]
        for stored, new in zip(self.layers[layer], (k, v), strict=True):
            stored[rows, :, slots] = new


@dataclass
class PrefillLayout:
    """Writes packed tokens' keys and values to the cache, and lets them attend to cached ones."""

    cache: KVCache
    packed: SegmentLayout
    rows: Tensor  # [tokens], like `slots`
    slots: Tensor
    # These locate the cached context, which `packed` numbers after the new tokens.
    context_rows: Tensor
    context_slots: Tensor
    read: Tensor  # These tokens' final states are needed.

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Tensor:
        self.cache.write(layer, self.rows, self.slots, k, v)
        if len(self.context_rows):
            context = (
                t[self.context_rows, :, self.context_slots] for t in self.cache.layers[layer]
            )
            k, v = map(torch.cat, zip((k, v), context, strict=True))
        return self.packed.attend(layer, q, k, v, rules)


@dataclass(frozen=True)
class DecodeShape:
    """Says how much of the caches a step reads, and the size of the largest group."""

    rows: int
    slots: int
    group_size: int
    state_rows: int = 0


def _decode_kernel(device: torch.device, rules: LayerRules) -> AbstractContextManager[object]:
    """On Hopper, cuDNN's kernel is up to four times as fast as the default for a masked step.

    It builds a plan for each shape, but a decode step's shapes are rounded to a few.
    """
    if device.type != "cuda" or rules.window or torch.cuda.get_device_capability(device)[0] != 9:
        return nullcontext()
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *others], set_priority=True)


@dataclass
class DecodeLayout:
    """Attends with one new token per running sequence, without waiting for the device."""

    cache: KVCache
    shape: DecodeShape
    rows: Tensor  # [tokens], like the three below
    slots: Tensor
    owner_ids: Tensor
    positions: Tensor
    _masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.cache.assign(self.rows, self.slots, self.owner_ids, self.positions)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Tensor:
        self.cache.write(layer, self.rows, self.slots, k, v)
        shape = self.shape
        keys, values = (t[: shape.rows, :, : shape.slots] for t in self.cache.layers[layer])
        # Query heads that share a key head are laid out as further queries of that head.
        grouped = q.unflatten(1, (k.shape[1], -1))
        repeats = grouped.shape[2]
        grid = q.new_zeros(shape.rows, k.shape[1], shape.group_size, repeats, q.shape[2])
        grid[self.rows, :, self.owner_ids] = grouped
        if (rules.window, repeats) not in self._masks:
            self._masks[rules.window, repeats] = self._mask(rules.window, repeats, q.dtype)
        mask = self._masks[rules.window, repeats]
        if rules.sinks is not None:
            rules = replace(rules, sinks=rules.sinks.view(-1, repeats).repeat(1, shape.group_size))
        with _decode_kernel(q.device, rules):
            output = masked_attention(grid.flatten(2, 3), keys, values, mask, rules)
        output = torch.unflatten(output, 2, (shape.group_size, repeats))
        return output[self.rows, :, self.owner_ids].flatten(1, 2)

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        shape = self.shape
        owners = self.cache.owners[: shape.rows, None, : shape.slots]
        owner_ids = torch.arange(shape.group_size, device=owners.device)[:, None]
        visible = (owners == owner_ids) | (owners == PROMPT)
        if window is not None:
            now = owners.new_zeros(shape.rows, shape.group_size)
            now[self.rows, self.owner_ids] = self.positions
            then = self.cache.positions[: shape.rows, None, : shape.slots]
            visible &= now[:, :, None] - then < window
        mask = additive_mask(visible, dtype)[:, None, :, None]
        return mask.expand(-1, -1, -1, repeats, -1).flatten(2, 3).contiguous()
