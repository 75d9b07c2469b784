"""Which rows and seeds each step gets. It has no state, so a resume cannot drift."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from quartet.batch import Offsets
from quartet.client.types import SampleRequest, seeds
from quartet_coordinator.settings.steps import TrainConfig


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> Offsets:
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Schedule:
    """Joins the epochs into one stream of rows, so that no row is left over."""

    def __init__(
        self,
        items: Sequence[Any],
        step_size: int,
        train: TrainConfig,
        *,
        seed: int,
        shuffle: bool,
        samples: int,
    ) -> None:
        self._items, self.step_size, self.fixed_steps = items, step_size, train.steps
        self._seed, self._shuffle, self._samples = seed, shuffle, samples
        # With a number of steps, the stream has no end.
        self._total = None if self.fixed_steps else (train.epochs or 1) * len(items)

    def steps(self, step: int, used: int) -> int:
        """Returns the run's length if `step` steps have used `used` prompts and none refills."""
        if self._total is None:
            return self.fixed_steps or 0
        return step + math.ceil((self._total - used) / self.step_size)

    def stream_indices(self, position: int, count: int) -> range:
        stop = position + count
        return range(position, stop if self._total is None else min(stop, self._total))

    def item(self, index: int) -> Any:
        epoch, row = divmod(index, len(self._items))
        if self._shuffle:
            row = int(_permutation(len(self._items), self._seed, epoch)[row])
        return self._items[row]

    def request(self, index: int) -> SampleRequest:
        sample_seeds = seeds(self._samples, self._seed, "train", index)
        return SampleRequest(index, self.item(index), sample_seeds)
