"""What a scorer is."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from quartet.errors import BadRow
from quartet.v1 import reward_pb2

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
# A function may take so many seconds for each sample of the current call.
sample_timeout: ContextVar[float] = ContextVar("sample_timeout", default=DEFAULT_TIMEOUT)


@dataclass(frozen=True)
class Score:
    reward: float | None  # It is None if the scorer does not apply to the sample.
    details: Mapping[str, float] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    reason: str


class Scorer(Protocol):
    async def score(self, samples: Sequence[reward_pb2.Sample]) -> Sequence[Score | Failure]:
        """Returns one outcome for each sample, in order."""


def to_result(sample_id: str, outcome: Score | Failure) -> reward_pb2.ScoreResult:
    if isinstance(outcome, Failure):
        return reward_pb2.ScoreResult(id=sample_id, error=outcome.reason)
    result = reward_pb2.ScoreResult(id=sample_id, details=outcome.details, notes=outcome.notes)
    if outcome.reward is None:
        result.not_applicable = True
    elif math.isfinite(outcome.reward):
        result.reward = outcome.reward
    else:
        result.error = f"it returned {outcome.reward}"
    return result


def encode_each(
    samples: Sequence[reward_pb2.Sample], encode: Callable[[reward_pb2.Sample], T]
) -> tuple[dict[int, T], dict[int, Score | Failure]]:
    """Returns, by index, the samples that can be encoded, and the failures of the others."""
    encoded, failures = dict[int, T](), dict[int, Score | Failure]()
    for index, sample in enumerate(samples):
        try:
            encoded[index] = encode(sample)
        except BadRow as error:
            failures[index] = Failure(str(error))
    return encoded, failures
