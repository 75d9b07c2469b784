"""Which prompts and seeds each step gets. It has no state, so a resume cannot drift."""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from quartet.batch import Offsets
from quartet_coordinator.config.schema import Config
from quartet_coordinator.types import Attempt, Prompt


def seeds(count: int, *identity: object) -> list[int]:
    digest = hashlib.shake_128(repr(identity).encode()).digest(8 * count)
    return [int(seed) >> 1 for seed in np.frombuffer(digest, "<u8")]


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> Offsets:
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Schedule:
    """Epochs follow each other as one stream of prompts, so no row is left over."""

    def __init__(self, prompts: Sequence[Prompt], config: Config) -> None:
        self._prompts = prompts
        self._config = config
        # With a number of steps, the stream has no end.
        self._total = None if config.train.steps else (config.train.epochs or 1) * len(prompts)

    def steps(self, step: int, used: int) -> int:
        """The run's length, if its first `step` steps took `used` prompts, without refills."""
        if self._total is None:
            return self._config.train.steps or 0
        return step + math.ceil((self._total - used) / self._config.rollout.prompts_per_step)

    def places(self, position: int, count: int) -> range:
        """Up to `count` places in the stream, from `position`."""
        stop = position + count
        return range(position, stop if self._total is None else min(stop, self._total))

    def attempt(self, place: int) -> Attempt:
        config = self._config
        epoch, row = divmod(place, len(self._prompts))
        if config.data.shuffle:
            row = _permutation(len(self._prompts), config.run.seed, epoch)[row]
        samples = config.rollout.samples_per_prompt
        return Attempt(place, self._prompts[row], seeds(samples, config.run.seed, "train", place))
