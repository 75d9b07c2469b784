"""The run's vocabulary."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quartet.batch import Floats, Ints, offsets_of
from quartet.chat.messages import Message
from quartet.client.types import Prompt, Tokens, Trajectory

# A record of a data file: its line or row, from 1, what that is called, and its fields.
Numbered = tuple[int, str, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Score:
    reward: float
    details: Mapping[str, float]


@dataclass(frozen=True, slots=True, eq=False)
class Dialogue:
    """One of the policy's chats in an environment."""

    number: int  # of its episode, within the group
    environment: str
    role: str
    tokens: Tokens
    turn_lengths: Sequence[int]  # in sampled tokens
    turn_rewards: Sequence[float]  # a part of its score
    messages: Sequence[Mapping[str, Any]]
    limit: str = ""  # that the episode reached


@dataclass(frozen=True, slots=True, eq=False)
class Rollout:
    """As one agent had it. With a dialogue, the trajectory is all its answers, end to end."""

    group: int
    prompt: Prompt
    trajectory: Trajectory
    score: Score
    reference_logprobs: Floats | None = None
    teacher_logprobs: Floats | None = None
    dialogue: Dialogue | None = None

    @property
    def advantage_group(self) -> tuple[int, str]:
        """Those that it is compared with have the same."""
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
    """For people to read."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    made = "".join(f" {call['name']}({json.dumps(call['arguments'])})" for call in calls)
    return f"{message['role']}: {message['content']}{made}"


def advantage_groups(rollouts: Iterable[Rollout]) -> list[list[Rollout]]:
    """Of episodes that are in the order of those."""
    return [list(group) for _, group in itertools.groupby(rollouts, lambda r: r.advantage_group)]


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """What a method learns from at once. Of a pair, the better comes first."""

    sequences: Sequence[Tokens]
    labels: Sequence[float] = ()  # whether the response is desirable, or each step good
    margin: float = 0.0
    head: str = ""
    # For each sequence, which of its targets are the response's, if the prompt is trained too.
    in_response: Sequence[NDArray[np.bool_]] = ()
    # How many sequences each response takes, if any takes several. Their log-probabilities add up.
    response_sizes: Sequence[int] = ()
    prompt: Prompt | None = None  # with `response`, only if it is to be scored or sampled from
    response: Message | str = ""
    row_index: int | None = None  # its place among the run's stored rows
    # From frozen models, when it is about to be used.
    reference: Sequence[float] = ()  # each response's summed log-probability
    teacher: tuple[Ints, Floats] | None = None  # the likeliest tokens at each target

    @property
    def responses(self) -> list[Sequence[Tokens]]:
        sizes = np.array(self.response_sizes or [1] * len(self.sequences))
        return [self.sequences[start:end] for start, end in itertools.pairwise(offsets_of(sizes))]

    def of_responses(self, responses: Sequence[Sequence[Tokens]]) -> Self:
        sizes = list(map(len, responses))
        sequences = [sequence for response in responses for sequence in response]
        return replace(self, sequences=sequences, response_sizes=sizes if max(sizes) > 1 else ())
