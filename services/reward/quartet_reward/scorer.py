"""What a scorer is."""

import math
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from quartet.v1 import reward_pb2

DEFAULT_TIMEOUT = 600.0
# The seconds that a function may take for each sample of the current call.
sample_timeout: ContextVar[float] = ContextVar("sample_timeout", default=DEFAULT_TIMEOUT)


@dataclass(frozen=True)
class Score:
    reward: float
    details: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    reason: str


class Scorer(Protocol):
    async def score(self, samples: Sequence[reward_pb2.Sample]) -> Sequence[Score | Failure]:
        """One outcome for each sample, in order."""


def to_result(sample_id: str, outcome: Score | Failure) -> reward_pb2.ScoreResult:
    if isinstance(outcome, Failure):
        return reward_pb2.ScoreResult(id=sample_id, error=outcome.reason)
    if not math.isfinite(outcome.reward):
        return reward_pb2.ScoreResult(id=sample_id, error=f"it returned {outcome.reward}")
    return reward_pb2.ScoreResult(id=sample_id, reward=outcome.reward, details=outcome.details)


def conversation(sample: reward_pb2.Sample) -> list[dict[str, str]]:
    """The turns before the response. A plain prompt is a single user turn."""
    turns = [{"role": message.role, "content": message.content} for message in sample.messages]
    return turns or [{"role": "user", "content": sample.prompt}]
