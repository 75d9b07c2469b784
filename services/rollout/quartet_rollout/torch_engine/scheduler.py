"""Choosing which groups run: as many as the cache holds now, oldest first.

No room is set aside for tokens that may never be sampled. When the cache fills, the newest group
is pre-empted: it keeps its tokens and its random state, and its keys and values are computed again
once there is room. The oldest group never gives way to another, so every sample finishes.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import torch

from quartet.models.decoder import default_token_budget
from quartet_rollout.torch_engine.runner import Runner
from quartet_rollout.torch_engine.sequences import SequenceGroup, count_sequences

_MAX_SAMPLES = {"cpu": 256, "cuda": 1024}
# A group joins only if the batch then has room for this many steps, or it could be pre-empted
# before it had repaid its prefill.
_HEADROOM_STEPS = 256


class Scheduler:
    """Decides which groups start and stop. The caller prefills and releases them."""

    def __init__(self, device: torch.device) -> None:
        self._max_samples = _MAX_SAMPLES[device.type]
        self._token_budget = default_token_budget(device)
        self.waiting: deque[SequenceGroup] = deque()
        self.running: list[SequenceGroup] = []

    def admit(self, runner: Runner) -> list[SequenceGroup]:
        """Starts the waiting groups that fit, until they fill a prefill, and returns them."""

        def overflow(joining: Sequence[SequenceGroup]) -> bool:
            return not self._fits(runner, [*self.running, *joining], _HEADROOM_STEPS)

        while self.waiting and overflow([self.waiting[0]]):
            if self.running:
                return []
            # The group is too large even for an empty cache.
            self.waiting.extendleft(reversed(self.waiting.popleft().halves()))
        candidates = list(self._next_prefill(runner))
        count = bisect_left(
            range(len(candidates)), True, key=lambda i: overflow(candidates[: i + 1])
        )
        admitted = [self.waiting.popleft() for _ in range(count)]
        self.running += admitted
        return admitted

    def _next_prefill(self, runner: Runner) -> Iterator[SequenceGroup]:
        """Yields the first waiting groups, until they reach the token budget."""
        tokens = 0
        for group in self.waiting:
            yield group
            tokens += group.cached_tokens() - runner.cached_prefix(group)
            if tokens >= self._token_budget:
                return

    def preempt(self, runner: Runner) -> list[SequenceGroup]:
        """Stops the newest groups until the rest can take a step, and returns the stopped ones."""
        stopped = []
        while self.running and not self._fits(runner, self.running, 0):
            stopped.append(self.running.pop())
        self.waiting.extendleft(stopped)
        return stopped

    def preempt_all(self) -> list[SequenceGroup]:
        stopped, self.running = self.running[::-1], []
        self.waiting.extendleft(stopped)
        return stopped

    def drop(self, requests: Collection[int]) -> list[SequenceGroup]:
        """Removes the groups of these requests, and returns those that were running."""
        self.waiting = deque(group for group in self.waiting if group.request not in requests)
        return self._remove([group for group in self.running if group.request in requests])

    def remove_finished(self) -> list[SequenceGroup]:
        return self._remove([group for group in self.running if not group.sequences])

    def _remove(self, groups: list[SequenceGroup]) -> list[SequenceGroup]:
        for group in groups:
            self.running.remove(group)
        return groups

    def _fits(self, runner: Runner, groups: Sequence[SequenceGroup], ahead: int) -> bool:
        """A single sample always runs, since nothing is left that could make room for it."""
        samples = count_sequences(groups)
        return samples == 1 or (samples <= self._max_samples and runner.fits(groups, ahead))
