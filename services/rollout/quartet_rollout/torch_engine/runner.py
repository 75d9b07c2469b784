"""The interface between the batcher and a way of running the model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from quartet_rollout.torch_engine.sequences import SampledSequence, SequenceGroup


class Runner(Protocol):
    def fits(self, groups: Sequence[SequenceGroup], ahead: int) -> bool:
        """Returns whether the cache holds the groups through the next step and `ahead` more."""

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        """Computes the groups' prompts and whatever they have sampled so far.

        Returns the final hidden states, group after group: one for a group that has sampled
        nothing yet, and otherwise one for each sequence.
        """

    def decode(self, groups: Sequence[SequenceGroup]) -> Tensor:
        """Feeds each sequence its last token. Returns [sequences, hidden]."""

    def release(self, group: SequenceGroup) -> None: ...

    def finish(self, group: SequenceGroup, sequence: SampledSequence) -> None:
        """Notes that the sequence has finished, and may cache it as a later prompt's prefix."""

    def clear_prefixes(self) -> None: ...

    def cached_prefix(self, group: SequenceGroup) -> int:
        """Returns how many of the group's prompt tokens are in the prefix cache."""
