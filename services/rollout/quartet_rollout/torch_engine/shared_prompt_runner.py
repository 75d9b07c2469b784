"""Running a model that can be packed, with each prompt cached once for its whole group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from quartet.attention_limits import gated_delta_layers
from quartet.models.attention import run_layers
from quartet.models.decoder import default_token_budget
from quartet.models.device import to_device
from quartet.models.packing import runs_within
from quartet.models.segments import Segment, SegmentLayout
from quartet.models.vision_inputs import VisionInputs
from quartet_rollout.torch_engine.cache import (
    PROMPT,
    DecodeLayout,
    DecodeShape,
    KVCache,
    PrefillLayout,
)
from quartet_rollout.torch_engine.graphs import CapturedSteps
from quartet_rollout.torch_engine.prefixes import PrefixCache
from quartet_rollout.torch_engine.recurrent_cache import (
    DecodeRecurrence,
    PrefillRecurrence,
    RecurrentCache,
)
from quartet_rollout.torch_engine.sequences import SampledSequence, SequenceGroup, count_sequences


@dataclass(frozen=True)
class _Span:
    """Holds a prompt's or a response's tokens, which follow the first `context` slots of a row."""

    token_ids: list[int]
    row: int
    owner: int
    first_slot: int
    context: int
    state_row: int  # This row of the recurrent cache holds the state after the context.
    shift: int = 0  # See `SequenceGroup.shift`.


def _round_up(count: int, steps: int, least: int = 1) -> int:
    """Rounds up to one of `steps` sizes per doubling, and to a multiple of `least`."""
    unit = max(least, (1 << count.bit_length()) // (2 * steps))
    return -(-count // unit) * unit


def _row_width(groups: Sequence[SequenceGroup], ahead: int = 0) -> int:
    return _round_up(max(group.cached_tokens(ahead) for group in groups), 4, 64)


def _first_slots(counts: dict[int, int]) -> np.ndarray:
    """Returns [2, tokens]: the rows and slots of the first `counts[row]` tokens of each row."""
    rows = np.repeat(list(counts), list(counts.values()))
    return np.stack([rows, np.concatenate([np.arange(count) for count in counts.values()])])


def _without_advancing(inputs: Tensor) -> Tensor:
    """Returns inputs for a warm-up, which may rewrite keys but must not advance any state."""
    warm_up = inputs.clone()
    warm_up[-1].zero_()
    return warm_up


class SharedPromptRunner:
    def __init__(
        self, model: PreTrainedModel, cache_bytes: int, vision_inputs: VisionInputs | None
    ) -> None:
        self._model, self._vision = model, vision_inputs
        self._cache = KVCache(model.device)
        self._recurrent = RecurrentCache(model.device)
        self._is_recurrent = bool(gated_delta_layers(model.config.get_text_config()))
        self._rows: list[SequenceGroup] = []
        self._used: dict[SequenceGroup, int] = {}  # Finished sequences' slots count too.
        on_gpu = model.device.type == "cuda"
        self._captured = CapturedSteps(self._step, _without_advancing) if on_gpu else None
        # One token through the model shows the shape of what each layer keeps.
        self._cache.resize(1, 1)
        self._recurrent.resize(1)
        self._run_packed([_Span([0], row=0, owner=PROMPT, first_slot=0, context=0, state_row=0)])
        # All memory is counted in slots, which take no bytes if no layer attends.
        slot_bytes = max(1, self._cache.bytes_per_slot)
        self._all_slots = cache_bytes // slot_bytes
        self._state_slots = -(-self._recurrent.bytes_per_row // slot_bytes)
        self._prefixes = PrefixCache(self._all_slots // 2, self._state_slots)
        self._keeps_prefixes = False

    def fits(self, groups: Sequence[SequenceGroup], ahead: int) -> bool:
        attended = len(groups) * _row_width(groups, ahead)
        return attended + count_sequences(groups) * self._state_slots <= self._max_slots(groups)

    def _max_slots(self, groups: Sequence[SequenceGroup]) -> int:
        """Returns the slots for running groups: all, or half once conversations keep prefixes."""
        shared = self._keeps_prefixes or any(map(self._leaves_prefixes, groups))
        return self._all_slots // 2 if shared else self._all_slots

    def _leaves_prefixes(self, group: SequenceGroup) -> bool:
        return group.continues is not None and not self._vision

    def finish(self, group: SequenceGroup, sequence: SampledSequence) -> None:
        if self._leaves_prefixes(group):
            self._keeps_prefixes = True
            ids = np.concatenate([group.prompt, np.array(sequence.token_ids[:-1], "<i4")])
            attended = self._cache.read(self._rows.index(group), sequence.owner_id)
            self._prefixes.put(ids, attended | self._recurrent.read(sequence))
        self._recurrent.remove([sequence])

    def clear_prefixes(self) -> None:
        self._prefixes.clear()

    def cached_prefix(self, group: SequenceGroup) -> int:
        # A group that was pre-empted has already taken its prefix.
        if group.generated or not group.continues:
            return 0
        # A response's last token was never an input.
        count = group.continues - 1
        return count if group.prompt[:count] in self._prefixes else 0

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        rows = range(len(self._rows), len(self._rows) + len(groups))
        self._rows += groups
        self._reserve()
        self._cache.clear(rows)
        self._recurrent.add([sequence for group in groups for sequence in group.sequences])
        self._used |= {group: group.cached_tokens() for group in groups}
        placed = dict(zip(rows, groups, strict=True))
        prompts = self._prefill_prompts(placed)
        responses = self._prefill_responses(placed)
        states = []
        for group, prompt in zip(groups, prompts, strict=True):
            states += [next(responses) for _ in group.sequences] if group.generated else [prompt]
        return torch.stack(states)

    def _prefill_prompts(self, groups: dict[int, SequenceGroup]) -> Tensor:
        """Returns the final state of each prompt. `groups` are keyed by row."""
        restored, spans, forks = self._restore_prefixes(groups), [], []
        for row, group in groups.items():
            cached = restored.get(row, 0)
            first, *others = (self._recurrent.rows[sequence] for sequence in group.sequences)
            spans.append(_Span(group.prompt[cached:].tolist(), row, PROMPT, cached, cached, first))
            forks += [(first, other) for other in others]
            group.prefilled += len(group.prompt) - cached
        hidden = self._run_packed(spans, list(groups.values()))
        # A prompt has run in its first sequence's recurrent state, which the others now copy.
        self._recurrent.copy(forks)
        return hidden

    def _prefill_responses(self, groups: dict[int, SequenceGroup]) -> Iterator[Tensor]:
        """Returns the final state of each sequence that has sampled before."""
        spans = []
        for row, group in groups.items():
            if not group.generated:
                continue
            context = len(group.prompt)
            for order, sequence in enumerate(group.sequences):
                slot, state_row = context + order * group.generated, self._recurrent.rows[sequence]
                location = row, sequence.owner_id, slot, context, state_row
                spans.append(_Span(sequence.token_ids, *location, group.shift))
        budget = default_token_budget(self._model.device)
        passes = runs_within(budget, spans, lambda span: len(span.token_ids))
        return iter([state for batch in passes for state in self._run_packed(batch)])

    def _restore_prefixes(self, groups: dict[int, SequenceGroup]) -> dict[int, int]:
        """Copies earlier turns to the start of their rows. Returns their lengths, by row."""
        counts, prefixes = {}, []
        for row, group in groups.items():
            if count := self.cached_prefix(group):
                counts[row] = count
                prefixes.append(self._prefixes.take(group.prompt[:count], len(group.sequences)))
                self._recurrent.write(group.sequences[0], prefixes[-1])
        if counts:
            rows, slots = self._tensor(_first_slots(counts))
            # In a prompt, a token's slot is its position.
            self._cache.assign(rows, slots, torch.full_like(rows, PROMPT), slots)
            for layer in self._cache.layers:
                k, v = map(torch.cat, zip(*(states[layer] for states in prefixes), strict=True))
                self._cache.write(layer, rows, slots, k, v)
        return counts

    def _run_packed(
        self, spans: Sequence[_Span], prompts_of: Sequence[SequenceGroup] = ()
    ) -> Tensor:
        """Returns each span's final state. If they are prompts, `prompts_of` has their images."""
        layout, positions = self._lay_out(spans)
        ids = self._tensor(np.concatenate([span.token_ids for span in spans]))
        images = {}
        if self._vision and prompts_of:
            images = self._vision.inputs(ids[None], [group.images for group in prompts_of])
            shifts = self._vision.shifts(ids, images, positions)
            for group, shift in zip(prompts_of, shifts[0, layout.read].tolist(), strict=True):
                group.shift = shift
            positions = positions + shifts
        recurrence = None
        if self._is_recurrent:
            lengths = [len(span.token_ids) for span in spans]
            recurrence = PrefillRecurrence(self._recurrent, lengths, [s.state_row for s in spans])
        return run_layers(self._model, ids, positions, layout, recurrence, **images)[layout.read]

    def _lay_out(self, spans: Sequence[_Span]) -> tuple[PrefillLayout, Tensor]:
        """Assigns the spans their slots. Also returns the positions that the model is given."""
        lengths = [len(span.token_ids) for span in spans]
        ends = np.cumsum(lengths)
        # Spans of one row share their context, which is read from the cache once.
        counts = {span.row: span.context for span in spans}
        contexts, start = {}, int(ends[-1])
        for row, count in counts.items():
            contexts[row] = range(start, start + count)
            start += count
        segments = [
            Segment(range(end - len(span.token_ids), end), contexts[span.row])
            for span, end in zip(spans, ends.tolist(), strict=True)
        ]
        packed = SegmentLayout(segments, self._model.device)
        columns = [(s.row, s.owner, s.first_slot - s.context, s.shift) for s in spans]
        rows, owners, offsets, shifts = self._tensor(np.repeat(columns, lengths, axis=0).T)
        positions = packed.positions
        slots = positions + offsets
        self._cache.assign(rows, slots, owners, positions)
        context_rows, context_slots = self._tensor(_first_slots(counts))
        read = self._tensor(ends - 1)
        layout = PrefillLayout(self._cache, packed, rows, slots, context_rows, context_slots, read)
        return layout, positions + shifts

    def decode(self, groups: Sequence[SequenceGroup]) -> Tensor:
        height, width, state_rows = self._reserve()
        rows = {group: row for row, group in enumerate(self._rows)}
        tokens = []
        for group in groups:
            for sequence in group.sequences:
                position = len(group.prompt) + len(sequence.token_ids) - 1
                location = rows[group], self._used[group], sequence.owner_id, position
                rotated, state_row = position + group.shift, self._recurrent.rows[sequence]
                tokens.append((sequence.token_ids[-1], *location, rotated, state_row, True))
                self._used[group] += 1
        group_size = max(group.size for group in groups)
        if self._captured is None:
            shape = DecodeShape(len(rows), max(self._used.values()), group_size, len(tokens))
            return self._step(self._tensor(np.array(tokens).T), shape)
        # Rounding keeps the graphs few. Copies of a token only write the same values again.
        padded = tokens + tokens[-1:] * (_round_up(len(tokens), 1, 16) - len(tokens))
        shape = DecodeShape(height, width, group_size, state_rows)
        return self._captured(self._tensor(np.array(padded).T), shape)[: len(tokens)]

    def _step(self, inputs: Tensor, shape: DecodeShape) -> Tensor:
        ids, rows, slots, owner_ids, positions, rotated, state_rows, advances = inputs
        layout = DecodeLayout(self._cache, shape, rows, slots, owner_ids, positions)
        recurrence = None
        if self._is_recurrent:
            recurrence = DecodeRecurrence(
                self._recurrent, shape.state_rows, state_rows, advances.bool()
            )
        return run_layers(self._model, ids, rotated, layout, recurrence)

    def release(self, group: SequenceGroup) -> None:
        row, last = self._rows.index(group), self._rows.pop()
        if last is not group:
            self._rows[row] = last
            self._cache.move(len(self._rows), row, self._used[last])
        del self._used[group]
        self._recurrent.remove(group.sequences)

    def _reserve(self) -> tuple[int, int, int]:
        """Makes room for the next step. Returns the rows, slots and state rows, rounded up."""
        width, max_slots = _row_width(self._rows), self._max_slots(self._rows)
        self._recurrent.compact()
        state_rows = 0
        if self._is_recurrent:
            sequences = count_sequences(self._rows)
            room = (max_slots - len(self._rows) * width) // self._state_slots
            state_rows = max(sequences, min(_round_up(sequences, 2), room))
        room = (max_slots - state_rows * self._state_slots) // width
        height = max(len(self._rows), min(_round_up(len(self._rows), 2), room))
        for group, used in self._used.items():
            # Only the slots of finished sequences can make a row overflow.
            if used + len(group.sequences) > width:
                owner_ids = [sequence.owner_id for sequence in group.sequences]
                self._used[group] = self._cache.compact(self._rows.index(group), owner_ids)
        rows, slots = map(max, (height, width), self._cache.owners.shape)
        capacity = max(state_rows, self._recurrent.capacity)
        if rows * slots + capacity * self._state_slots > max_slots:
            rows, slots, capacity = height, width, state_rows
        self._resize(rows, slots, capacity)
        return height, width, state_rows

    def _resize(self, rows: int, slots: int, state_rows: int) -> None:
        """Resizes both caches. The one that shrinks goes first, as the other may need its room."""
        reshapes = (rows, slots) != self._cache.owners.shape
        if self._captured is not None and (reshapes or state_rows != self._recurrent.capacity):
            self._captured.clear()
        if state_rows < self._recurrent.capacity:
            self._recurrent.resize(state_rows)
        if reshapes:
            self._cache.resize(rows, slots)
        if state_rows > self._recurrent.capacity:
            self._recurrent.resize(state_rows)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._model.device, torch.long)
