"""The run's vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quartet.batch import Floats, Ints

Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    id: int  # its line in the data file
    text: str  # as the data had it; of a conversation, the last user turn
    messages: Messages  # empty unless the policy sees a conversation
    label_json: str
    rendered: str  # as the policy sees it
    token_ids: Ints
    max_new_tokens: int


@dataclass(frozen=True, slots=True)
class Attempt:
    """A prompt to be played once for each seed, which makes a group."""

    group: int
    prompt: Prompt
    seeds: Sequence[int]


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """What the policy sampled after the prompt."""

    token_ids: Ints
    logprobs: Floats
    versions: Sequence[tuple[int, int]]  # where each policy version's tokens start, and the version
    stopped: bool  # by a stop token or string, and not by the length limit
    text: str
    # Under top-k or top-p, the tokens that could have been drawn, as in a `Batch`.
    kept_counts: Ints
    kept_ids: Ints

    @property
    def policy_version(self) -> int:
        """The oldest that sampled any of it."""
        return self.versions[0][1]


@dataclass(frozen=True, slots=True)
class Group:
    attempt: Attempt
    trajectories: Sequence[Trajectory]  # in the order of its seeds


@dataclass(frozen=True, slots=True)
class Score:
    reward: float
    details: Mapping[str, float]


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    group: int
    prompt: Prompt
    trajectory: Trajectory
    score: Score
    reference_logprobs: Floats | None = None
    teacher_logprobs: Floats | None = None
