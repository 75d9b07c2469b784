"""Samples that grow from one prompt."""

from dataclasses import dataclass, field

import numpy as np

from quartet.batch import Ints
from quartet_rollout.engine import Group, Response, Sampling

# A family's members attend within one cache row, at a cost that grows with the square of its size.
MOST_MEMBERS = 16


class Member:
    """One sample. Its randomness comes from its seed alone, whatever else is in the batch."""

    def __init__(self, index: int, place: int, seed: int) -> None:
        self.index = index  # in its group
        self.place = place  # in its family
        self.random = np.random.default_rng(seed)
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[tuple[int, int]] = []
        self.kept: list[list[int]] = []

    def append(self, token: int, logprob: float, version: int) -> None:
        if not self.versions or self.versions[-1][1] != version:
            self.versions.append((len(self.token_ids), version))
        self.token_ids.append(token)
        self.logprobs.append(logprob)


@dataclass(eq=False)
class Family:
    request: int
    group: int
    prompt: Ints
    max_new_tokens: int
    sampling: Sampling
    members: list[Member]  # those still running
    continues: int | None = None  # as in `Group`
    images: bytes = b""
    shift: int = 0  # what those add to the positions of later tokens
    prefilled: int = 0  # tokens of its prompt that were computed, and not yet reported
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = len(self.members)

    @classmethod
    def split(cls, request: int, position: int, group: Group, sampling: Sampling) -> list["Family"]:
        members = [Member(i, i % MOST_MEMBERS, seed) for i, seed in enumerate(group.seeds)]
        parts = [members[i : i + MOST_MEMBERS] for i in range(0, len(members), MOST_MEMBERS)]
        shared = request, position, group.prompt, group.max_new_tokens, sampling
        return [cls(*shared, part, group.continues, group.images) for part in parts]

    @property
    def most_tokens(self) -> int:
        """The most that it can ever have in the cache."""
        return len(self.prompt) + self.size * (self.max_new_tokens - 1)

    def retire(self) -> list[Member]:
        """Remove and return the members that have ended."""
        ended = [
            member
            for member in self.members
            if member.token_ids[-1] in self.sampling.stop_token_ids
            or len(member.token_ids) == self.max_new_tokens
            or self.sampling.completes_stop_string(member.token_ids)
        ]
        self.members = [member for member in self.members if member not in ended]
        return ended

    def response(self, member: Member) -> Response:
        prefilled, self.prefilled = self.prefilled, 0
        ids, logprobs = np.array(member.token_ids, "<i4"), np.array(member.logprobs, "<f4")
        return Response(
            self.group, member.index, ids, logprobs, member.versions, member.kept, prefilled
        )
