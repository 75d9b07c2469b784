"""Running the model over families: through the family cache, or through the model's own."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from quartet.models.attention import run_layers
from quartet.models.segments import Segment, SegmentLayout
from quartet.models.sight import Sight
from quartet_rollout.torch_engine.cache import (
    PROMPT,
    DecodeLayout,
    DecodeShape,
    FamilyCache,
    PrefillLayout,
)
from quartet_rollout.torch_engine.family import Family, Member
from quartet_rollout.torch_engine.graphs import CapturedSteps
from quartet_rollout.torch_engine.prefixes import Prefixes, States


class Runner(Protocol):
    def fits(self, families: Sequence[Family]) -> bool:
        """Whether these can all run to their longest at once."""

    def prefill(self, families: Sequence[Family]) -> Tensor:
        """Take them in, but for their last tokens. For new ones, returns [families, hidden]."""

    def decode(self, families: Sequence[Family]) -> Tensor:
        """Feed each member its last token. Returns [members, hidden]."""

    def release(self, family: Family) -> None: ...

    def remember(self, family: Family, member: Member) -> None:
        """It has ended, and a later prompt may go on from it."""

    def forget(self) -> None: ...

    def known(self, family: Family) -> int:
        """How many of its prompt's tokens need not be computed."""


def _round_up(count: int, steps: int, least: int = 1) -> int:
    """Up to one of `steps` sizes per doubling, and to a multiple of `least`."""
    unit = max(least, (1 << count.bit_length()) // (2 * steps))
    return -(-count // unit) * unit


class SharedPromptRunner:
    def __init__(self, model: PreTrainedModel, cache_bytes: int, sight: Sight | None) -> None:
        self._model, self._sight = model, sight
        self._cache = FamilyCache(model.device)
        self._rows: list[Family] = []
        self._used: dict[Family, int] = {}
        self._captured = CapturedSteps(self._step) if model.device.type == "cuda" else None
        # One token through the model shows the shape of each layer's keys and values.
        self._cache.resize(1, 1)
        self._run_packed([0], [Segment(range(1))], [(0, 0, PROMPT)], [0], [], [])
        self._all_slots = self._most_slots = cache_bytes // self._cache.bytes_per_slot
        self._prefixes = Prefixes(self._all_slots // 2)

    def fits(self, families: Sequence[Family]) -> bool:
        slots = _round_up(max(family.most_tokens for family in families), 4, 64)
        return _round_up(len(families), 2) * slots <= self._most_slots

    def remember(self, family: Family, member: Member) -> None:
        self._most_slots = self._all_slots // 2
        ids = np.concatenate([family.prompt, np.array(member.token_ids[:-1], "<i4")])
        self._prefixes.put(ids, self._cache.read(self._rows.index(family), member.place))

    def forget(self) -> None:
        self._prefixes.clear()

    def known(self, family: Family) -> int:
        # A response's last token was never an input.
        count = max(0, (family.continues or 0) - 1)
        return count if family.prompt[:count] in self._prefixes else 0

    def _recall(self, family: Family) -> tuple[int, States | None]:
        count = self.known(family)
        return count, self._prefixes.take(family.prompt[:count], family.size)

    def prefill(self, families: Sequence[Family]) -> Tensor:
        recalled = list(map(self._recall, families))
        runs = [
            [(PROMPT, family.prompt[known:].tolist())]
            + [(m.place, m.token_ids[:-1]) for m in family.members if len(m.token_ids) > 1]
            for family, (known, _) in zip(families, recalled, strict=True)
        ]
        computed = sum(len(tokens) for own in runs for _, tokens in own)
        segments: list[Segment] = []
        ids: list[int] = []
        ends: list[int] = []
        places: list[tuple[int, int, int]] = []  # each token's row, slot and owner
        earlier: list[tuple[int, int, int]] = []
        for family, (known, _), own_runs in zip(families, recalled, runs, strict=True):
            row, prompt = len(self._rows), range(len(ids), len(ids) + len(family.prompt) - known)
            past = range(computed + len(earlier), computed + len(earlier) + known)
            earlier += [(row, slot, PROMPT) for slot in range(known)]
            for owner, tokens in own_runs:
                own = range(len(ids), len(ids) + len(tokens))
                # Members have tokens here only after an update, when nothing is known.
                segments.append(Segment(own, past if owner == PROMPT else prompt))
                places += [(row, known + token - prompt.start, owner) for token in own]
                ids += tokens
            ends.append(prompt[-1])
            self._rows.append(family)
            self._used[family] = known + len(ids) - prompt.start
            family.prefilled += len(prompt)
        self._reserve()
        states = [own for _, own in recalled if own]
        return self._run_packed(ids, segments, places + earlier, ends, states, families)

    def _run_packed(
        self,
        ids: list[int],
        segments: list[Segment],
        places: list[tuple[int, int, int]],
        ends: list[int],
        earlier: Sequence[States],
        families: Sequence[Family],
    ) -> Tensor:
        """Returns the states at `ends`."""
        packed, read = SegmentLayout(segments, self._model.device), self._tensor(np.array(ends))
        rows, slots, owners = self._tensor(np.array(places).T)
        # In a prompt, a token's slot is its position.
        positions = torch.cat([packed.positions, slots[len(ids) :]])
        layout = PrefillLayout(self._cache, packed, earlier, rows, slots, owners, positions, read)
        inputs = self._tensor(np.array(ids))
        rotated, images = packed.positions, {}
        if self._sight:
            images = self._sight.inputs(inputs[None], [family.images for family in families])
            shifts = self._sight.shifts(inputs, images, rotated)
            for family, shift in zip(families, shifts[0, read].tolist(), strict=False):
                family.shift = shift
            rotated = rotated + shifts
        return run_layers(self._model, inputs, rotated, layout, **images)[read]

    def decode(self, families: Sequence[Family]) -> Tensor:
        rows = {family: row for row, family in enumerate(self._rows)}
        tokens = []
        for family in families:
            for member in family.members:
                position = len(family.prompt) + len(member.token_ids) - 1
                slot = self._used[family]
                place = rows[family], slot, member.place, position
                tokens.append((member.token_ids[-1], *place, position + family.shift))
                self._used[family] += 1
        height, width = self._reserve()
        places = max(family.size for family in families)
        if self._captured is None:
            shape = DecodeShape(len(rows), max(self._used.values()), places)
            return self._step(self._tensor(np.array(tokens).T), shape)
        # Rounding keeps the graphs few. Copies of a token only write the same values again.
        padded = tokens + tokens[-1:] * (_round_up(len(tokens), 1, 16) - len(tokens))
        inputs = self._tensor(np.array(padded).T)
        return self._captured(inputs, DecodeShape(height, width, places))[: len(tokens)]

    def _step(self, inputs: Tensor, shape: DecodeShape) -> Tensor:
        ids, rows, slots, places, positions, rotated = inputs
        layout = DecodeLayout(self._cache, shape, rows, slots, places, positions)
        return run_layers(self._model, ids, rotated, layout)

    def release(self, family: Family) -> None:
        row, last = self._rows.index(family), self._rows.pop()
        if last is not family:
            self._rows[row] = last
            self._cache.move(len(self._rows), row, self._used[last])
        del self._used[family]

    def _reserve(self) -> tuple[int, int]:
        """Make room for the rows and slots in use, and return those counts rounded up."""
        needed = _round_up(len(self._rows), 2), _round_up(max(self._used.values()), 4, 64)
        rows, slots = map(max, needed, self._cache.owners.shape)
        if (rows, slots) != self._cache.owners.shape:
            if self._captured is not None:
                self._captured.clear()
            self._cache.resize(*(needed if rows * slots > self._most_slots else (rows, slots)))
        return needed

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=self._model.device)


class PlainRunner:
    """For models that cannot be packed: each family is a batch, with the model's own cache."""

    _MOST_FAMILIES = 4

    def __init__(self, model: PreTrainedModel, sight: Sight | None) -> None:
        self._model, self._sight = model, sight
        self._caches: dict[Family, tuple[Any, dict[Member, int]]] = {}

    def fits(self, families: Sequence[Family]) -> bool:
        return len(families) <= self._MOST_FAMILIES

    def prefill(self, families: Sequence[Family]) -> Tensor:
        states = []
        for family in families:
            begun = len(family.members[0].token_ids) > 1
            texts = [family.prompt.tolist() + member.token_ids[:-1] for member in family.members]
            hidden, cache = self._run(family, texts if begun else texts[:1], None)
            rows = {member: row * begun for row, member in enumerate(family.members)}
            self._caches[family] = cache, rows
            states.append(hidden)
            family.prefilled += len(family.prompt)
        return torch.cat(states)

    def decode(self, families: Sequence[Family]) -> Tensor:
        states = []
        for family in families:
            cache, rows = self._caches[family]
            kept = [rows[member] for member in family.members]
            if kept != list(range(max(rows.values()) + 1)):
                cache.reorder_cache(torch.tensor(kept, device=self._model.device))
            last = [member.token_ids[-1:] for member in family.members]
            hidden, cache = self._run(family, last, cache)
            self._caches[family] = cache, {member: i for i, member in enumerate(family.members)}
            states.append(hidden)
        return torch.cat(states)

    def _run(self, family: Family, ids: list[list[int]], cache: Any) -> tuple[Tensor, Any]:
        input_ids = torch.tensor(ids, device=self._model.device)
        seen = self._seen(self._sight, family, input_ids, cache) if self._sight else {}
        output = self._model.base_model(input_ids=input_ids, cache=cache, use_cache=True, **seen)
        return output.last_hidden_state[:, -1], output.cache

    def _seen(self, sight: Sight, family: Family, ids: Tensor, cache: Any) -> dict[str, Tensor]:
        if cache is None:
            images = sight.inputs(ids, [family.images] * len(ids))
            places = torch.arange(ids.shape[1], device=ids.device)
            family.shift = int(sight.shifts(ids[0], images, places)[0, -1])
            return images
        if not sight.bends_positions:
            return {}
        # The model would take the shift of whichever prompt it read last.
        position = len(family.prompt) + len(family.members[0].token_ids) - 1 + family.shift
        return {"position_ids": torch.full_like(ids, position)}

    def release(self, family: Family) -> None:
        del self._caches[family]

    def remember(self, family: Family, member: Member) -> None:
        """A model's own cache cannot be cut to one member, so each turn reads all before it."""

    def forget(self) -> None:
        pass

    def known(self, family: Family) -> int:
        return 0
