"""Running a model that can be packed, through the family cache."""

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
from quartet.models.segments import Segment, SegmentLayout
from quartet.models.vision_inputs import VisionInputs
from quartet_rollout.torch_engine.cache import (
    PROMPT,
    DecodeLayout,
    DecodeShape,
    FamilyCache,
    PrefillLayout,
)
from quartet_rollout.torch_engine.graphs import CapturedSteps
from quartet_rollout.torch_engine.prefixes import Prefixes
from quartet_rollout.torch_engine.recurrent_cache import (
    DecodeRecurrence,
    PrefillRecurrence,
    RecurrentCache,
)
from quartet_rollout.torch_engine.sequences import SampledSequence, SequenceGroup


@dataclass(frozen=True)
class _Span:
    """Tokens of a prompt or of one response, which follow the first `context` slots of a row."""

    token_ids: list[int]
    row: int
    owner: int
    first_slot: int
    context: int
    seat: int  # in the recurrent cache, which holds the end of the context
    shift: int = 0  # as in `SequenceGroup`


def _round_up(count: int, steps: int, least: int = 1) -> int:
    """Up to one of `steps` sizes per doubling, and to a multiple of `least`."""
    unit = max(least, (1 << count.bit_length()) // (2 * steps))
    return -(-count // unit) * unit


def _row_width(families: Sequence[SequenceGroup], ahead: int = 0) -> int:
    return _round_up(max(family.cached_tokens(ahead) for family in families), 4, 64)


def _first_slots(counts: dict[int, int]) -> np.ndarray:
    """[2, slots]: the rows and the slots of so many tokens from the start of each row."""
    rows = np.repeat(list(counts), list(counts.values()))
    return np.stack([rows, np.concatenate([np.arange(count) for count in counts.values()])])


def _passes(spans: Sequence[_Span], budget: int) -> Iterator[Sequence[_Span]]:
    """Consecutive spans with at most `budget` tokens in all, or one that is longer."""
    start = tokens = 0
    for end, span in enumerate(spans):
        if tokens and tokens + len(span.token_ids) > budget:
            yield spans[start:end]
            start, tokens = end, 0
        tokens += len(span.token_ids)
    if tokens:
        yield spans[start:]


def _count_members(families: Sequence[SequenceGroup]) -> int:
    return sum(len(family.members) for family in families)


def _without_advancing(inputs: Tensor) -> Tensor:
    """Keys and values can be written twice, but a recurrent state must take each token once."""
    rehearsed = inputs.clone()
    rehearsed[-1].zero_()
    return rehearsed


class SharedPromptRunner:
    def __init__(
        self, model: PreTrainedModel, cache_bytes: int, vision_inputs: VisionInputs | None
    ) -> None:
        self._model, self._sight = model, vision_inputs
        self._cache = FamilyCache(model.device)
        self._recurrent = RecurrentCache(model.device)
        self._recurs = bool(gated_delta_layers(model.config.get_text_config()))
        self._rows: list[SequenceGroup] = []
        self._used: dict[SequenceGroup, int] = {}  # slots, with those of members that have ended
        on_gpu = model.device.type == "cuda"
        self._captured = CapturedSteps(self._step, _without_advancing) if on_gpu else None
        # One token through the model shows the shape of what each layer keeps.
        self._cache.resize(1, 1)
        self._recurrent.resize(1)
        self._run_packed([_Span([0], row=0, owner=PROMPT, first_slot=0, context=0, seat=0)])
        # All room is counted in slots. They are empty if no layer attends.
        slot_bytes = max(1, self._cache.bytes_per_slot)
        self._all_slots = cache_bytes // slot_bytes
        self._seat_slots = -(-self._recurrent.bytes_per_seat // slot_bytes)
        self._prefixes = Prefixes(self._all_slots // 2, self._seat_slots)
        self._keeps_prefixes = False

    def fits(self, families: Sequence[SequenceGroup], ahead: int) -> bool:
        attended = len(families) * _row_width(families, ahead)
        return attended + _count_members(families) * self._seat_slots <= self._most_slots(families)

    def _most_slots(self, families: Sequence[SequenceGroup]) -> int:
        """From the first conversation on, half of the cache is for prefixes."""
        shared = self._keeps_prefixes or any(map(self._leaves_prefixes, families))
        return self._all_slots // 2 if shared else self._all_slots

    def _leaves_prefixes(self, family: SequenceGroup) -> bool:
        return family.continues is not None and not self._sight

    def remember(self, family: SequenceGroup, member: SampledSequence) -> None:
        if self._leaves_prefixes(family):
            self._keeps_prefixes = True
            ids = np.concatenate([family.prompt, np.array(member.token_ids[:-1], "<i4")])
            attended = self._cache.read(self._rows.index(family), member.place)
            self._prefixes.put(ids, attended | self._recurrent.read(member))
        self._recurrent.remove([member])

    def forget(self) -> None:
        self._prefixes.clear()

    def known(self, family: SequenceGroup) -> int:
        # A family that was pre-empted has already taken its prefix.
        if family.generated or not family.continues:
            return 0
        # A response's last token was never an input.
        count = family.continues - 1
        return count if family.prompt[:count] in self._prefixes else 0

    def prefill(self, families: Sequence[SequenceGroup]) -> Tensor:
        rows = range(len(self._rows), len(self._rows) + len(families))
        self._rows += families
        self._reserve()
        self._cache.clear(rows)
        self._recurrent.add([member for family in families for member in family.members])
        self._used |= {family: family.cached_tokens() for family in families}
        placed = dict(zip(rows, families, strict=True))
        prompts = self._prefill_prompts(placed)
        responses = self._prefill_responses(placed)
        states = []
        for family, prompt in zip(families, prompts, strict=True):
            states += [next(responses) for _ in family.members] if family.generated else [prompt]
        return torch.stack(states)

    def _prefill_prompts(self, families: dict[int, SequenceGroup]) -> Tensor:
        """`families` are keyed by row. Returns the final state of each prompt."""
        recalled, spans, seats = self._recall(families), [], self._recurrent.seats
        for row, family in families.items():
            known, seat = recalled.get(row, 0), seats[family.members[0]]
            spans.append(_Span(family.prompt[known:].tolist(), row, PROMPT, known, known, seat))
            family.prefilled += len(family.prompt) - known
        hidden = self._run_packed(spans, list(families.values()))
        # A prompt has run in the seat of its first member, and the others start from that too.
        others = [(own.members[0], other) for own in families.values() for other in own.members[1:]]
        self._recurrent.copy([seats[first] for first, _ in others], [seats[m] for _, m in others])
        return hidden

    def _prefill_responses(self, families: dict[int, SequenceGroup]) -> Iterator[Tensor]:
        """Returns the final state of each member that has sampled before."""
        spans = []
        for row, family in families.items():
            context = len(family.prompt)
            for order, member in enumerate(family.members if family.generated else ()):
                slot, seat = context + order * family.generated, self._recurrent.seats[member]
                spans.append(
                    _Span(member.token_ids, row, member.place, slot, context, seat, family.shift)
                )
        passes = _passes(spans, default_token_budget(self._model.device))
        return iter([state for own in passes for state in self._run_packed(own)])

    def _recall(self, families: dict[int, SequenceGroup]) -> dict[int, int]:
        """Copy earlier turns to the start of their rows. Returns their lengths, by row."""
        counts, prefixes = {}, []
        for row, family in families.items():
            if count := self.known(family):
                counts[row] = count
                prefixes.append(self._prefixes.take(family.prompt[:count], len(family.members)))
                self._recurrent.write(family.members[0], prefixes[-1])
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
        if self._sight and prompts_of:
            images = self._sight.inputs(ids[None], [family.images for family in prompts_of])
            shifts = self._sight.shifts(ids, images, positions)
            for family, shift in zip(prompts_of, shifts[0, layout.read].tolist(), strict=True):
                family.shift = shift
            positions = positions + shifts
        recurrence = None
        if self._recurs:
            lengths, seats = [len(span.token_ids) for span in spans], [span.seat for span in spans]
            recurrence = PrefillRecurrence(self._recurrent, lengths, seats, self._model.device)
        return run_layers(self._model, ids, positions, layout, recurrence, **images)[layout.read]

    def _lay_out(self, spans: Sequence[_Span]) -> tuple[PrefillLayout, Tensor]:
        """Assign the spans their slots. Also returns the positions that the model is given."""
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

    def decode(self, families: Sequence[SequenceGroup]) -> Tensor:
        height, width, seats = self._reserve()
        rows = {family: row for row, family in enumerate(self._rows)}
        tokens = []
        for family in families:
            for member in family.members:
                position = len(family.prompt) + len(member.token_ids) - 1
                slot = self._used[family]
                place = rows[family], slot, member.place, position
                seat = self._recurrent.seats[member]
                tokens.append((member.token_ids[-1], *place, position + family.shift, seat, True))
                self._used[family] += 1
        places = max(family.size for family in families)
        if self._captured is None:
            shape = DecodeShape(len(rows), max(self._used.values()), places, len(tokens))
            return self._step(self._tensor(np.array(tokens).T), shape)
        # Rounding keeps the graphs few. Copies of a token only write the same values again.
        padded = tokens + tokens[-1:] * (_round_up(len(tokens), 1, 16) - len(tokens))
        inputs = self._tensor(np.array(padded).T)
        return self._captured(inputs, DecodeShape(height, width, places, seats))[: len(tokens)]

    def _step(self, inputs: Tensor, shape: DecodeShape) -> Tensor:
        ids, rows, slots, places, positions, rotated, seats, advances = inputs
        layout = DecodeLayout(self._cache, shape, rows, slots, places, positions)
        recurrence = None
        if self._recurs:
            recurrence = DecodeRecurrence(self._recurrent, shape.seats, seats, advances.bool())
        return run_layers(self._model, ids, rotated, layout, recurrence)

    def release(self, family: SequenceGroup) -> None:
        row, last = self._rows.index(family), self._rows.pop()
        if last is not family:
            self._rows[row] = last
            self._cache.move(len(self._rows), row, self._used[last])
        del self._used[family]
        self._recurrent.remove(family.members)

    def _reserve(self) -> tuple[int, int, int]:
        """Make room for every row's next step. Returns the rows, slots and seats, rounded up."""
        width, most = _row_width(self._rows), self._most_slots(self._rows)
        self._recurrent.compact()
        seats = 0
        if self._recurs:
            members = _count_members(self._rows)
            room = (most - len(self._rows) * width) // self._seat_slots
            seats = max(members, min(_round_up(members, 2), room))
        room = (most - seats * self._seat_slots) // width
        height = max(len(self._rows), min(_round_up(len(self._rows), 2), room))
        for family, used in self._used.items():
            # Only the slots of members that have ended can make a row overflow.
            if used + len(family.members) > width:
                places = [member.place for member in family.members]
                self._used[family] = self._cache.compact(self._rows.index(family), places)
        rows, slots = map(max, (height, width), self._cache.owners.shape)
        capacity = max(seats, self._recurrent.capacity)
        if rows * slots + capacity * self._seat_slots > most:
            rows, slots, capacity = height, width, seats
        self._resize(rows, slots, capacity)
        return height, width, seats

    def _resize(self, rows: int, slots: int, seats: int) -> None:
        """Whichever cache shrinks goes first, since the other may need its room."""
        reshapes = (rows, slots) != self._cache.owners.shape
        if self._captured is not None and (reshapes or seats != self._recurrent.capacity):
            self._captured.clear()
        if seats < self._recurrent.capacity:
            self._recurrent.resize(seats)
        if reshapes:
            self._cache.resize(rows, slots)
        if seats > self._recurrent.capacity:
            self._recurrent.resize(seats)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._model.device, torch.long)
