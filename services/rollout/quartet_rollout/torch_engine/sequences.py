"""Samples that grow from one prompt."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from quartet.batch import Ints
from quartet_rollout.engine import Group, Response, Sampling

# A group's sequences attend within one cache row, at a cost that grows with their count squared.
MAX_GROUP_SIZE = 16


class SampledSequence:
    """Holds one sample, whose randomness comes from its seed alone, whatever is in the batch."""

    def __init__(self, index: int, seed: int) -> None:
        self.index = index  # This is the position of its seed in the request's group.
        self.owner_id = 0  # Its `SequenceGroup` sets this, and it marks its slots in the cache.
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
class SequenceGroup:
    """Holds samples of one prompt that run in step, so that all have the same number of tokens."""

    request: int
    group_index: int
    prompt: Ints
    max_new_tokens: int
    sampling: Sampling
    sequences: list[SampledSequence]  # Finished sequences are removed.
    continues: int | None = None
    images: bytes = b""
    shift: int = 0  # The images add this to the positions of later tokens.
    prefilled: int = 0  # This many prompt tokens were computed, and not yet reported.
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = len(self.sequences)
        for owner_id, sequence in enumerate(self.sequences):
            sequence.owner_id = owner_id

    @classmethod
    def split(
        cls, request: int, position: int, group: Group, sampling: Sampling
    ) -> list["SequenceGroup"]:
        sequences = [SampledSequence(index, seed) for index, seed in enumerate(group.seeds)]
        starts = range(0, len(sequences), MAX_GROUP_SIZE)
        parts = [sequences[start : start + MAX_GROUP_SIZE] for start in starts]
        shared = request, position, group.prompt, group.max_new_tokens, sampling
        return [cls(*shared, part, group.continues, group.images) for part in parts]

    def halves(self) -> list["SequenceGroup"]:
        """Returns two groups with half of the sequences each. The group must not be in a cache."""
        middle = len(self.sequences) // 2
        first, second = self.sequences[:middle], self.sequences[middle:]
        return [replace(self, sequences=first), replace(self, sequences=second, prefilled=0)]

    @property
    def generated(self) -> int:
        """Returns how many tokens each sequence has sampled."""
        return len(self.sequences[0].token_ids)

    def response_inputs(self, ahead: int = 0) -> int:
        """Returns how many of a response's tokens are cached after the next 1 + `ahead` steps."""
        # A response's last token is never an input.
        return min(self.generated + ahead, self.max_new_tokens - 1)

    def cached_tokens(self, ahead: int = 0) -> int:
        """Counts the prompt once, and the `response_inputs` of every sequence."""
        return len(self.prompt) + len(self.sequences) * self.response_inputs(ahead)

    def retire(self) -> list[SampledSequence]:
        """Removes and returns the sequences that have finished."""
        ended = [
            sequence
            for sequence in self.sequences
            if sequence.token_ids[-1] in self.sampling.stop_token_ids
            or len(sequence.token_ids) == self.max_new_tokens
            or self.sampling.completes_stop_string(sequence.token_ids)
        ]
        self.sequences = [sequence for sequence in self.sequences if sequence not in ended]
        return ended

    def response(self, sequence: SampledSequence) -> Response:
        prefilled, self.prefilled = self.prefilled, 0
        ids, logprobs = np.array(sequence.token_ids, "<i4"), np.array(sequence.logprobs, "<f4")
        versions, kept = sequence.versions, sequence.kept
        return Response(self.group_index, sequence.index, ids, logprobs, versions, kept, prefilled)


def count_sequences(groups: Iterable[SequenceGroup]) -> int:
    return sum(len(group.sequences) for group in groups)
