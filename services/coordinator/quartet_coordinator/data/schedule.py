"""Which rows and seeds each step gets. It has no state, so a resume cannot drift."""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from quartet.batch import Offsets
from quartet.client.types import SampleRequest
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.settings.schema import Config


def seeds(count: int, *identity: object) -> list[int]:
    digest = hashlib.shake_128(repr(identity).encode()).digest(8 * count)
    return [int(seed) >> 1 for seed in np.frombuffer(digest, "<u8")]


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> Offsets:
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Schedule:
    """Epochs follow each other as one stream of rows, so no row is left over."""

    def __init__(self, items: Sequence[Any], config: Config) -> None:
        self._items = items
        samples = ALGORITHMS[config.algorithm].samples
        self.step_size = config.rollout.prompts_per_step if samples else config.train.batch_size
        self._config = config
        # With a number of steps, the stream has no end.
        self._total = None if config.train.steps else (config.train.epochs or 1) * len(items)

    def steps(self, step: int, used: int) -> int:
        """The run's length, if its first `step` steps took `used` prompts, without refills."""
        if self._total is None:
            return self._config.train.steps or 0
        return step + math.ceil((self._total - used) / self.step_size)

    def places(self, position: int, count: int) -> range:
        """Up to `count` places in the stream, from `position`."""
        stop = position + count
        return range(position, stop if self._total is None else min(stop, self._total))

    def item(self, place: int) -> Any:
        epoch, row = divmod(place, len(self._items))
        if self._config.data.shuffle:
            row = int(_permutation(len(self._items), self._config.run.seed, epoch)[row])
        return self._items[row]

    def request(self, place: int) -> SampleRequest:
        samples, seed = self._config.rollout.samples_per_prompt, self._config.run.seed
        return SampleRequest(place, self.item(place), seeds(samples, seed, "train", place))
