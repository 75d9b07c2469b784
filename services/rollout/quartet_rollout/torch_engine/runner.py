"""What the batcher needs from a way of running the model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from quartet_rollout.torch_engine.sequences import SampledSequence, SequenceGroup


class Runner(Protocol):
    def fits(self, families: Sequence[SequenceGroup], ahead: int) -> bool:
        """Whether the cache can hold these through their next step and `ahead` steps more."""

    def prefill(self, families: Sequence[SequenceGroup]) -> Tensor:
        """Compute their prompts and whatever they have sampled so far.

        Returns the final hidden states, family after family: one for a family that has sampled
        nothing yet, and otherwise one for each member.
        """

    def decode(self, families: Sequence[SequenceGroup]) -> Tensor:
        """Feed each member its last token. Returns [members, hidden]."""

    def release(self, family: SequenceGroup) -> None: ...

    def remember(self, family: SequenceGroup, member: SampledSequence) -> None:
        """The member has ended, and a later prompt may go on from it."""

    def forget(self) -> None: ...

    def known(self, family: SequenceGroup) -> int:
        """How many of its prompt's tokens need not be computed."""
