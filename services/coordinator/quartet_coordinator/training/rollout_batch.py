"""Episodes as a trainer's batch, made a piece at a time as it is sent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from quartet.batch import Batch, Floats, offsets_of
from quartet.client.types import Tokens, joined
from quartet_coordinator.types import Rollout

_PIECE_TOKENS = 1 << 16


@dataclass(frozen=True)
class RolloutBatch:
    """Joined at once, a step's tokens would be a second copy of all that the coordinator holds."""

    episodes: Sequence[Rollout]
    columns: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)  # a part per episode

    def adding(self, **columns: Sequence[np.ndarray]) -> Self:
        """With more of `Batch`'s fields."""
        return replace(self, columns={**self.columns, **columns})

    def split(self, per_token: Floats) -> list[Floats]:
        ends = offsets_of(
            np.array([len(episode.trajectory.token_ids) for episode in self.episodes])
        )
        return np.split(per_token, ends[1:-1])

    def select(self, indices: Iterable[int]) -> Self:
        chosen = list(indices)
        columns = {name: [parts[i] for i in chosen] for name, parts in self.columns.items()}
        return type(self)([self.episodes[i] for i in chosen], columns)

    def __iter__(self) -> Iterator[Batch]:
        start, tokens, sequences = 0, 0, list[Tokens]()
        for stop, episode in enumerate(self.episodes, 1):
            sequences.append(episode.tokens)
            tokens += len(sequences[-1].ids)
            if tokens >= _PIECE_TOKENS or stop == len(self.episodes):
                parts = {name: own[start:stop] for name, own in self.columns.items()}
                yield joined(sequences, **{n: np.concatenate(own) for n, own in parts.items()})
                start, tokens, sequences = stop, 0, []
