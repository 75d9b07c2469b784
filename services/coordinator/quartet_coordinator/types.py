"""The records that the coordinator's parts exchange: rollouts, scores and examples."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quartet.batch import Floats, Ints, offsets_of
from quartet.chat.messages import Message
from quartet.client.types import Prompt, Tokens, Trajectory

# A data file's record: its number from 1, the unit ("line" or "row"), and its fields.
Numbered = tuple[int, str, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Score:
    reward: float
    details: Mapping[str, float]
    # This has each scorer's score, or None for one that does not apply to the sample.
    scores: Mapping[str, float | None] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class Dialogue:
    """Holds one of the policy's chats in an environment."""

    number: int  # the episode's index within its group
    environment: str
    role: str
    tokens: Tokens
    turn_lengths: Sequence[int]  # in sampled tokens
    turn_rewards: Sequence[float]  # these are included in the rollout's score
    messages: Sequence[Mapping[str, Any]]
    limit: str = ""  # the limit that ended the episode, if any


@dataclass(frozen=True, slots=True, eq=False)
class Rollout:
    """Holds one agent's scored sample. With a dialogue, the trajectory joins all its answers."""

    group: int
    prompt: Prompt
    trajectory: Trajectory
    score: Score
    reference_logprobs: Floats | None = None
    teacher_logprobs: Floats | None = None
    dialogue: Dialogue | None = None

    @property
    def advantage_group(self) -> tuple[int, str]:
        """Returns a key that is equal for the rollouts that are compared with each other."""
        return self.group, self.dialogue.role if self.dialogue else ""

    @property
    def turn_lengths(self) -> Sequence[int]:
        return self.dialogue.turn_lengths if self.dialogue else [len(self.trajectory.token_ids)]

    @property
    def turn_rewards(self) -> Sequence[float]:
        return self.dialogue.turn_rewards if self.dialogue else [0.0]

    @property
    def tokens(self) -> Tokens:
        return self.dialogue.tokens if self.dialogue else self.prompt.answered(self.trajectory)


def format_message(message: Mapping[str, Any]) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    made = "".join(f" {call['name']}({json.dumps(call['arguments'])})" for call in calls)
    return f"{message['role']}: {message['content']}{made}"


def advantage_groups(rollouts: Iterable[Rollout]) -> list[list[Rollout]]:
    """Splits rollouts into advantage groups. Each group's rollouts must be adjacent."""
    return [list(group) for _, group in itertools.groupby(rollouts, lambda r: r.advantage_group)]


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """Holds one unit of supervised training. In a pair, the better response comes first."""

    sequences: Sequence[Tokens]
    labels: Sequence[float] = ()  # whether the response is desirable, or each step good
    margin: float = 0.0
    head: str = ""
    # For each sequence, which of its targets are the response's, if the prompt is trained too.
    in_response: Sequence[NDArray[np.bool_]] = ()
    # How many sequences each response takes, if any takes several. Their log-probabilities add up.
    response_sizes: Sequence[int] = ()
    prompt: Prompt | None = None  # set, like `response`, only for scoring or sampling
    response: Message | str = ""
    row_index: int | None = None  # its index in the data set's store
    # The frozen models' outputs are filled in just before the example is used.
    reference: Sequence[float] = ()  # each response's summed log-probability
    teacher: tuple[Ints, Floats] | None = None  # the top-k tokens at each target

    @property
    def responses(self) -> list[Sequence[Tokens]]:
        sizes = np.array(self.response_sizes or [1] * len(self.sequences))
        return [self.sequences[start:end] for start, end in itertools.pairwise(offsets_of(sizes))]

    def of_responses(self, responses: Sequence[Sequence[Tokens]]) -> Self:
        sizes = list(map(len, responses))
        sequences = [sequence for response in responses for sequence in response]
        return replace(self, sequences=sequences, response_sizes=sizes if max(sizes) > 1 else ())
