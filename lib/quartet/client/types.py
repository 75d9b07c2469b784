"""What goes to the services and comes back: prompts, trajectories and token sequences."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quartet.batch import Batch, Floats, Ints, image_columns
from quartet.chat.messages import Conversation, Messages, Schemas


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
    row_json: str = ""  # as in `Sample`; empty if no scorer or environment could read it

    @property
    def conversation(self) -> Conversation:
        return Conversation(self.messages, self.tools, self.variables)

    @classmethod
    def of_ids(cls, token_ids: ArrayLike, max_new_tokens: int) -> Self:
        """Makes a prompt that can be sampled from, but not scored."""
        return cls(0, "", (), "null", "", np.asarray(token_ids, "<i4"), max_new_tokens)

    def answered(self, trajectory: "Trajectory") -> "Tokens":
        return Tokens.of(self.token_ids, trajectory.token_ids, self.images)


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """It asks for one sample of the prompt for each seed. Those samples are a group."""

    group: int
    prompt: Prompt
    seeds: Sequence[int]
    continues: int | None = None  # as in `GroupRequest`


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """This is what the policy sampled after the prompt."""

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
        """This is the oldest version that sampled any of its tokens."""
        return self.versions[0][1]


@dataclass(frozen=True, slots=True)
class Group:
    request: SampleRequest
    trajectories: Sequence[Trajectory]  # in the order of its seeds


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """This is one sequence. Its mask marks the targets: the tokens that have a loss."""

    ids: Ints
    mask: NDArray[np.bool_]
    images: bytes | None = None  # as in `Prompt`

    @classmethod
    def of(cls, context: ArrayLike, targets: ArrayLike, images: bytes | None = None) -> Self:
        ids = np.concatenate([np.asarray(part, np.int32) for part in (context, targets)])
        return cls(ids, np.arange(len(ids)) >= max(1, np.size(context)), images)

    @property
    def start(self) -> int:
        """This is the position of the first target."""
        return int(self.mask.argmax())


def joined(sequences: Sequence[Tokens], **columns: Any) -> Batch:
    if sequences[0].images is not None:
        columns |= image_columns([sequence.images or b"" for sequence in sequences])
    return Batch(
        lengths=np.array([len(sequence.ids) for sequence in sequences], np.int32),
        token_ids=np.concatenate([sequence.ids for sequence in sequences]),
        mask=np.concatenate([sequence.mask for sequence in sequences]),
        **columns,
    )


def seeds(count: int, *identity: object) -> list[int]:
    """Derives seeds from what a sample is, so that they do not depend on timing."""
    digest = hashlib.shake_128(repr(identity).encode()).digest(8 * count)
    return [int(seed) >> 1 for seed in np.frombuffer(digest, "<u8")]
