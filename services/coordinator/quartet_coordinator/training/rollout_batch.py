"""Rollouts as a trainer's batch, built one piece at a time while it is sent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from quartet.batch import Batch, Floats, Offsets, offsets_of
from quartet.client.types import Tokens, joined
from quartet_coordinator.types import Rollout

_PIECE_TOKENS = 1 << 16


@dataclass(frozen=True)
class RolloutBatch:
    """It yields pieces, since joining a step's tokens at once would double their memory."""

    rollouts: Sequence[Rollout]
    columns: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)  # a part per rollout

    def adding(self, **columns: Sequence[np.ndarray]) -> Self:
        """Returns a copy with more of `Batch`'s fields."""
        return replace(self, columns={**self.columns, **columns})

    @property
    def lengths(self) -> Offsets:
        return np.array([len(rollout.trajectory.token_ids) for rollout in self.rollouts])

    def split(self, per_token: Floats) -> list[Floats]:
        return np.split(per_token, offsets_of(self.lengths)[1:-1])

    def select(self, indices: Iterable[int]) -> Self:
        chosen = list(indices)
        columns = {name: [parts[i] for i in chosen] for name, parts in self.columns.items()}
        return type(self)([self.rollouts[i] for i in chosen], columns)

    def __iter__(self) -> Iterator[Batch]:
        start, tokens, sequences = 0, 0, list[Tokens]()
        for stop, rollout in enumerate(self.rollouts, 1):
            sequences.append(rollout.tokens)
            tokens += len(sequences[-1].ids)
            if tokens >= _PIECE_TOKENS or stop == len(self.rollouts):
                parts = {name: column[start:stop] for name, column in self.columns.items()}
                yield joined(sequences, **{n: np.concatenate(part) for n, part in parts.items()})
                start, tokens, sequences = stop, 0, []
