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
        size, train = config.rollout.prompts_per_step, config.train
        self.total = train.steps * size if train.steps else (train.epochs or 1) * len(prompts)

    def steps(self, step: int, position: int) -> int:
        """The run's length, if `position` prompts had been taken by the end of `step`."""
        size = self._config.rollout.prompts_per_step
        return self._config.train.steps or step + math.ceil((self.total - position) / size)

    def take(self, position: int) -> list[Attempt]:
        """A step's prompts, from `position` in the stream. Only the last of `epochs` has fewer."""
        end = position + self._config.rollout.prompts_per_step
        stop = end if self._config.train.steps else min(end, self.total)
        return [self._attempt(place) for place in range(position, stop)]

    def _attempt(self, place: int) -> Attempt:
        config = self._config
        epoch, row = divmod(place, len(self._prompts))
        if config.data.shuffle:
            row = _permutation(len(self._prompts), config.run.seed, epoch)[row]
        samples = config.rollout.samples_per_prompt
        return Attempt(place, self._prompts[row], seeds(samples, config.run.seed, "train", place))
