"""What the batcher needs from a way of running the model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from quartet_rollout.torch_engine.family import Family, Member


class Runner(Protocol):
    def fits(self, families: Sequence[Family], ahead: int) -> bool:
        """Whether the cache can hold these through their next step and `ahead` steps more."""

    def prefill(self, families: Sequence[Family]) -> Tensor:
        """Compute their prompts and whatever they have sampled so far.

        Returns the final hidden states, family after family: one for a family that has sampled
        nothing yet, and otherwise one for each member.
        """

    def decode(self, families: Sequence[Family]) -> Tensor:
        """Feed each member its last token. Returns [members, hidden]."""

    def release(self, family: Family) -> None: ...

    def remember(self, family: Family, member: Member) -> None:
        """The member has ended, and a later prompt may go on from it."""

    def forget(self) -> None: ...

    def known(self, family: Family) -> int:
        """How many of its prompt's tokens need not be computed."""
