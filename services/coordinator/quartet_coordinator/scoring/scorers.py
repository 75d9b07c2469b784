"""The run's scorers, and their weighted sum. A failure is retried, and never becomes a score."""

import asyncio
import itertools
import json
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
from quartet.rewards.inputs import groups_of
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
from quartet_coordinator.scoring.needs import ScorerNeeds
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
        self.backend, self._patience = backend, patience
        self._deadline: float | None = None

    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        while True:
            results = await self.backend.score(samples)
            faults = [result.error for result in results if result.error]
            if not (self.backend.unreachable and faults):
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
        pending = samples = list(map(self._with_its_columns, samples))
        # A judge has tried again by itself, and would only say the same once more.
        pauses = _PAUSES[:1] if self.reward.judge else _PAUSES
        for tries, pause in enumerate(pauses, 1):
            await asyncio.sleep(pause)
            calls = self._calls_for(pending, is_last_retry=tries == len(pauses) > 1)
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

    def _with_its_columns(self, sample: pb.Sample) -> pb.Sample:
        if (columns := self.reward.columns) is None:
            return sample
        row, narrowed = json.loads(sample.row_json or "{}"), pb.Sample()
        narrowed.CopyFrom(sample)
        narrowed.row_json = json.dumps({name: row.get(name) for name in columns})
        return narrowed

    def _calls_for(
        self, samples: Sequence[pb.Sample], *, is_last_retry: bool
    ) -> Iterable[Sequence[pb.Sample]]:
        """A function that takes batches may compare a group's responses, so it gets them all."""
        backend = self._backend
        is_served = isinstance(backend, ReconnectingBackend) and backend.backend.runs_function
        whole_groups = is_served or bool(self.reward.function)
        if not is_last_retry:
            return split_into_calls(samples, whole_groups=whole_groups)
        # One slow or bad sample can fail a whole call, so each gets its last try alone.
        is_grouped = whole_groups and all(sample.HasField("group") for sample in samples)
        return groups_of(samples) if is_grouped else [[sample] for sample in samples]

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
    if not (answers[0].HasField("reward") or answers[0].not_applicable):
        return answers[0].error or "it gave no reward"
    return "" if math.isfinite(answers[0].reward) else f"it returned {answers[0].reward}"


class Scorers:
    def __init__(
        self,
        backends: Mapping[RewardConfig, ScorerBackend],
        stop_texts: Mapping[int, str],
        needs: ScorerNeeds | None = None,
    ) -> None:
        self._needs = needs or ScorerNeeds()
        self._scorers = [ScorerClient(reward, backend) for reward, backend in backends.items()]
        # Rules need the rendered prompt to see whether the chat template has opened the reasoning.
        self.renders = any(not (reward.rule == "exact" or reward.judge) for reward in backends)
        self._stop_texts = stop_texts

    @property
    def titles(self) -> list[str]:
        return [scorer.reward.title for scorer in self._scorers]

    async def score_alone(self, title: str, sample: pb.Sample) -> float | None:
        self._needs.complete(sample)
        (result,) = await self._scorers[self.titles.index(title)].score([sample])
        return None if result is None or result.not_applicable else result.reward

    async def score(
        self, groups: Sequence[Group], unscored: list[int] | None = None
    ) -> list[Score | None]:
        """Returns what `score_samples` does, for each trajectory."""
        if not self._scorers:
            return [Score(0.0, {}) for group in groups for _ in group.trajectories]
        samples = [
            self.sample_of_trajectory(group.request.group, str(i), group.request.prompt, response)
            for group in groups
            for i, response in enumerate(group.trajectories)
        ]
        return await self.score_samples(samples, unscored)

    async def score_samples(
        self, samples: Sequence[pb.Sample], unscored: list[int] | None = None
    ) -> list[Score | None]:
        """A sample gets None if a scorer failed on it and drops it, or if no scorer applies to it.

        In the second case, its index is added to `unscored`.
        """
        for sample in samples:
            self._needs.complete(sample)
        columns = await together(scorer.score(samples) for scorer in self._scorers)
        scores = [self._combine(results) for results in zip(*columns, strict=True)]
        # Scorers that are only watched do not count, unless there are no others.
        counted = [s.reward.title for s in self._scorers if s.reward.weight] or self.titles
        for index, score in enumerate(scores):
            if score and all(score.scores[title] is None for title in counted):
                scores[index] = None
                if unscored is not None:
                    unscored.append(index)
        return scores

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
            row_json=prompt.row_json if "row" in self._needs.inputs else "",
            rendered_prompt=prompt_for_given_text(rendered, text) if ending is None else rendered,
            rendered_response=text + (ending or "") if self.renders else "",
        )

    def sample_of_trajectory(
        self, group: int, key: str, prompt: Prompt, trajectory: Trajectory
    ) -> pb.Sample:
        ending = self._stop_texts.get(int(trajectory.token_ids[-1]), "")
        sample = self.sample(f"{group}.{key}", prompt, trajectory.text, ending)
        sample.group, sample.step = group, trajectory.policy_version
        if self._needs.reads_tokens:
            sample.token_ids.extend(trajectory.token_ids.tolist())
        return sample

    def _combine(self, results: Sequence[pb.ScoreResult | None]) -> Score | None:
        total, details, scores, notes = 0.0, {}, dict[str, float | None](), dict[str, str]()
        for scorer, result in zip(self._scorers, results, strict=True):
            if result is None:
                return None
            title = scorer.reward.title
            scores[title] = None if result.not_applicable else result.reward
            if not result.not_applicable:
                total += scorer.reward.weight * result.reward
                details[title] = result.reward
            details |= {f"{title}/{name}": value for name, value in sorted(result.details.items())}
            notes |= {f"{title}/{name}": text for name, text in sorted(result.notes.items())}
        return Score(total, details, scores, notes)
