"""The run's vocabulary."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quartet.batch import Batch, Floats, Ints, image_columns, offsets_of
from quartet.chat.messages import Conversation, Message, Messages, Schemas

# A record of a data file: its line or row, from 1, what that is called, and its fields.
Numbered = tuple[int, str, dict[str, Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    id: int  # its line or row in the data, counted on through all files
    text: str  # as the data had it; of a conversation, the last user turn
    messages: Messages  # empty unless the policy sees a conversation
    label_json: str
    rendered: str  # as the policy sees it
    token_ids: Ints
    max_new_tokens: int
    environment: str = ""  # FILE.py:NAME
    images: bytes | None = None  # packed; None in a run without images
    marked_ids: Sequence[int] = ()  # as in `GroupRequest`
    tools: Schemas = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # the row's, for the chat template

    @property
    def conversation(self) -> Conversation:
        return Conversation(self.messages, self.tools, self.variables)

    @classmethod
    def of_ids(cls, token_ids: ArrayLike, max_new_tokens: int) -> Self:
        """One that only a sampler gets."""
        return cls(0, "", (), "null", "", np.asarray(token_ids, "<i4"), max_new_tokens)

    def answered(self, trajectory: "Trajectory") -> "Tokens":
        return Tokens.of(self.token_ids, trajectory.token_ids, self.images)


@dataclass(frozen=True, slots=True)
class Attempt:
    """A prompt to be played once for each seed, which makes a group."""

    group: int
    prompt: Prompt
    seeds: Sequence[int]
    continues: int | None = None  # as in `GroupRequest`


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
    prefilled: int = 0  # tokens before it that had to be computed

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
class Dialogue:
    """One of the policy's chats in an environment."""

    number: int  # of its episode, within the group
    environment: str
    role: str
    tokens: "Tokens"
    turn_lengths: Sequence[int]  # in sampled tokens
    turn_rewards: Sequence[float]  # a part of its score
    messages: Sequence[Mapping[str, Any]]
    limit: str = ""  # that the episode reached


@dataclass(frozen=True, slots=True, eq=False)
class Episode:
    """As one agent had it. With a dialogue, the trajectory is all its answers, end to end."""

    group: int
    prompt: Prompt
    trajectory: Trajectory
    score: Score
    reference_logprobs: Floats | None = None
    teacher_logprobs: Floats | None = None
    dialogue: Dialogue | None = None

    @property
    def cohort(self) -> tuple[int, str]:
        """Those that it is compared with have the same."""
        return self.group, self.dialogue.role if self.dialogue else ""

    @property
    def turn_lengths(self) -> Sequence[int]:
        return self.dialogue.turn_lengths if self.dialogue else [len(self.trajectory.token_ids)]

    @property
    def turn_rewards(self) -> Sequence[float]:
        return self.dialogue.turn_rewards if self.dialogue else [0.0]

    @property
    def tokens(self) -> "Tokens":
        if self.dialogue:
            return self.dialogue.tokens
        return self.prompt.answered(self.trajectory)


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """One sequence, and which of its tokens are targets."""

    ids: Ints
    mask: NDArray[np.bool_]
    images: bytes | None = None  # as in `Prompt`

    @classmethod
    def of(cls, context: ArrayLike, targets: ArrayLike, images: bytes | None = None) -> Self:
        ids = np.concatenate([np.asarray(part, np.int32) for part in (context, targets)])
        return cls(ids, np.arange(len(ids)) >= max(1, np.size(context)), images)

    @property
    def start(self) -> int:
        """Where its first target is."""
        return int(self.mask.argmax())


def spoken(message: Mapping[str, Any]) -> str:
    """For people to read."""
    calls = [own["function"] for own in message.get("tool_calls", ())]
    made = "".join(f" {call['name']}({json.dumps(call['arguments'])})" for call in calls)
    return f"{message['role']}: {message['content']}{made}"


def cohorts(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """Of episodes that are in the order of those."""
    return [list(own) for _, own in itertools.groupby(episodes, lambda episode: episode.cohort)]


def joined(sequences: Sequence[Tokens], **columns: Any) -> Batch:
    if sequences[0].images is not None:
        columns |= image_columns([sequence.images or b"" for sequence in sequences])
    return Batch(
        lengths=np.array([len(sequence.ids) for sequence in sequences], np.int32),
        token_ids=np.concatenate([sequence.ids for sequence in sequences]),
        mask=np.concatenate([sequence.mask for sequence in sequences]),
        **columns,
    )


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
    slot: int | None = None  # its place among the run's stored rows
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
