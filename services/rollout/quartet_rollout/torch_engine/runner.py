"""What the batcher needs from a way of running the model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from quartet_rollout.torch_engine.sequences import SampledSequence, SequenceGroup


class Runner(Protocol):
    def fits(self, groups: Sequence[SequenceGroup], ahead: int) -> bool:
        """Whether the cache can hold these through their next step and `ahead` steps more."""

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        """Compute their prompts and whatever they have sampled so far.

        Returns the final hidden states, family after family: one for a family that has sampled
        nothing yet, and otherwise one for each member.
        """

    def decode(self, groups: Sequence[SequenceGroup]) -> Tensor:
        """Feed each member its last token. Returns [members, hidden]."""

    def release(self, group: SequenceGroup) -> None: ...

    def finish(self, group: SequenceGroup, sequence: SampledSequence) -> None:
        """The member has ended, and a later prompt may go on from it."""

    def clear_prefixes(self) -> None: ...

    def cached_prefix(self, group: SequenceGroup) -> int:
        """How many of its prompt's tokens need not be computed."""
