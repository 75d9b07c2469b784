"""The run's scorers, and their weighted sum. A failure is retried, and never becomes a score."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence

from quartet.chat.messages import Message
from quartet.chat.plain_text import as_text
from quartet.chat.samples import sample_of
from quartet.client.pool import Pool
from quartet.client.types import Group, Prompt, Trajectory
from quartet.concurrency import together
from quartet.errors import QuartetError
from quartet.reasoning import prompt_for_given_text
from quartet.telemetry.spans import span
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.chat.http import http_settings
from quartet_coordinator.console import report
from quartet_coordinator.scoring.grpc import (
    CustomBackend,
    CustomGrpcBackend,
    GrpcBackend,
    ScorerBackend,
    custom_credentials,
    split_into_calls,
)
from quartet_coordinator.scoring.http import HttpBackend
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.types import Score

log = logging.getLogger(__name__)

_PAUSES = (0, 0.5, 2)  # Each try waits so many seconds.
# A reward service can count on these limits. They keep a queue from using up a call's deadline.
CALL_SAMPLES, CALLS_PER_REPLICA = 64, 16


def check_custom(reward: RewardConfig) -> None:
    """Checks the settings of a user's service, without calling it."""
    if reward.address:
        custom_credentials(reward)
    elif reward.url:
        http_settings(reward)


def custom_backend(reward: RewardConfig) -> CustomBackend:
    return HttpBackend(reward) if reward.url else CustomGrpcBackend(reward)


class PooledBackend:
    """This spreads calls over the replicas of Quartet's reward service."""

    def __init__(self, pool: Pool[GrpcBackend]) -> None:
        self.pool = pool

    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        return await self.pool.call(len(samples), lambda backend: backend.score(samples))


class ReconnectingBackend:
    """This makes calls wait while a user's service cannot be reached, as during its restart."""

    def __init__(self, backend: CustomBackend, patience: float) -> None:
        self._backend, self._patience = backend, patience
        self._deadline: float | None = None

    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        while True:
            results = await self._backend.score(samples)
            faults = [result.error for result in results if result.error]
            if not (self._backend.unreachable and faults):
                self._deadline = None
                return results
            if self._deadline is None:
                self._deadline = time.monotonic() + self._patience
                report(f"{faults[0]}\nWaiting for its return.")
            if time.monotonic() > self._deadline:
                return results
            await asyncio.sleep(1)


class ScorerClient:
    def __init__(self, reward: RewardConfig, backend: ScorerBackend) -> None:
        self.reward, self._backend = reward, backend
        replicas = backend.pool.size if isinstance(backend, PooledBackend) else 1
        self._calls = asyncio.Semaphore(CALLS_PER_REPLICA * replicas)

    async def score(self, samples: Sequence[pb.Sample]) -> list[pb.ScoreResult | None]:
        """Returns each sample's result, or None if the sample is to be dropped."""
        results: dict[str, pb.ScoreResult] = {}
        pending = samples
        # A judge has tried again by itself, and would only say the same once more.
        pauses = _PAUSES[:1] if self.reward.judge else _PAUSES
        for tries, pause in enumerate(pauses, 1):
            await asyncio.sleep(pause)
            # One slow or bad sample can fail a whole call, so each gets its last try alone.
            is_last_retry = tries == len(pauses) > 1
            calls = ([sample] for sample in pending) if is_last_retry else split_into_calls(pending)
            answers = by_id(itertools.chain(*await together(map(self._call, calls))))
            faults = {sample.id: fault_of(answers.get(sample.id, [])) for sample in pending}
            results |= {key: answers[key][0] for key, fault in faults.items() if not fault}
            pending = [sample for sample in pending if faults[sample.id]]
            if not pending:
                return [results[sample.id] for sample in samples]
            log.warning("the reward %s failed: %s", self.reward.title, faults[pending[0].id])
        if self.reward.drops:
            return [results.get(sample.id) for sample in samples]
        times = f" {len(pauses)} times" if len(pauses) > 1 else ""
        raise QuartetError(
            f"the reward {self.reward.title} failed{times} on the prompt of line "
            f"{pending[0].id.partition('.')[0]}: {faults[pending[0].id]}\n"
            f"The response was {pending[0].response!r:.200}"
        )

    async def _call(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        with span("score", reward=self.reward.title, samples=len(samples)):
            async with self._calls:
                return await self._backend.score(samples)


def by_id(results: Iterable[pb.ScoreResult]) -> dict[str, list[pb.ScoreResult]]:
    answers: dict[str, list[pb.ScoreResult]] = {}
    for result in results:
        answers.setdefault(result.id, []).append(result)
    return answers


def fault_of(answers: Sequence[pb.ScoreResult]) -> str:
    if len(answers) != 1:
        return f"it gave {len(answers)} results for one sample"
    if not answers[0].HasField("reward"):
        return answers[0].error or "it gave no reward"
    return "" if math.isfinite(answers[0].reward) else f"it returned {answers[0].reward}"


class Scorers:
    def __init__(
        self, backends: Mapping[RewardConfig, ScorerBackend], stop_texts: Mapping[int, str]
    ) -> None:
        self._scorers = [ScorerClient(reward, backend) for reward, backend in backends.items()]
        # Rules need the rendered prompt to see whether the chat template has opened the reasoning.
        self.renders = any(not (reward.rule == "exact" or reward.judge) for reward in backends)
        self._stop_texts = stop_texts

    @property
    def titles(self) -> list[str]:
        return [scorer.reward.title for scorer in self._scorers]

    async def score_alone(self, title: str, sample: pb.Sample) -> float | None:
        (result,) = await self._scorers[self.titles.index(title)].score([sample])
        return None if result is None else result.reward

    async def score(self, groups: Sequence[Group]) -> list[Score | None]:
        """Returns each trajectory's score, or None if the trajectory is to be dropped."""
        if not self._scorers:
            return [Score(0.0, {}) for group in groups for _ in group.trajectories]
        samples = [
            self.sample_of_trajectory(f"{group.request.group}.{i}", group.request.prompt, response)
            for group in groups
            for i, response in enumerate(group.trajectories)
        ]
        return await self.score_samples(samples)

    async def score_samples(self, samples: Sequence[pb.Sample]) -> list[Score | None]:
        columns = await together(scorer.score(samples) for scorer in self._scorers)
        return [self._combine(results) for results in zip(*columns, strict=True)]

    def sample(
        self, key: str, prompt: Prompt, response: Message | str, ending: str | None = None
    ) -> pb.Sample:
        """Builds a sample, which `key` tells apart from the others of its prompt.

        `ending` is a sampled response's stop token, or empty. It is None for text that was given.
        """
        rendered = prompt.rendered if self.renders else ""
        text = response if isinstance(response, str) else as_text(response)
        return sample_of(
            prompt.conversation,
            response,
            id=f"{prompt.id}.{key}",
            prompt=prompt.text,
            label_json=prompt.label_json,
            rendered_prompt=prompt_for_given_text(rendered, text) if ending is None else rendered,
            rendered_response=text + (ending or "") if self.renders else "",
        )

    def sample_of_trajectory(self, key: str, prompt: Prompt, trajectory: Trajectory) -> pb.Sample:
        ending = self._stop_texts.get(int(trajectory.token_ids[-1]), "")
        return self.sample(key, prompt, trajectory.text, ending)

    def _combine(self, results: Sequence[pb.ScoreResult | None]) -> Score | None:
        total, details = 0.0, {}
        for scorer, result in zip(self._scorers, results, strict=True):
            if result is None:
                return None
            title = scorer.reward.title
            total += scorer.reward.weight * result.reward
            details[title] = result.reward
            details |= {f"{title}/{name}": value for name, value in sorted(result.details.items())}
        return Score(total, details)
