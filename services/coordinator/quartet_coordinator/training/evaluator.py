"""Evaluating during a run: on held-out examples, on held-out prompts, and on benchmark suites."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np

from quartet.client.types import Prompt, SampleRequest, seeds
from quartet.client.weight_sync import WeightSync
from quartet.errors import InputError, QuartetError
from quartet.telemetry.spans import span
from quartet_coordinator.chat.models import LocalModel
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.evaluation import tracked
from quartet_coordinator.evaluation.runner import BenchmarkRunner
from quartet_coordinator.evaluation.suites.base import Graders
from quartet_coordinator.metrics.results import (
    PromptResult,
    Ranges,
    Result,
    Scores,
    finite,
    identities,
    is_cost,
    pass_at_k_scores,
    score_ranges,
    worst_scores,
)
from quartet_coordinator.metrics.step import Metrics, count_episodes
from quartet_coordinator.settings.agents import environment_title
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config, EvalConfig
from quartet_coordinator.storage.code import function_digests
from quartet_coordinator.storage.journal import read_lines
from quartet_coordinator.storage.moves import Moves
from quartet_coordinator.training.collector import RolloutCollector
from quartet_coordinator.training.supervised_learner import SupervisedLearner
from quartet_coordinator.types import Rollout, format_message


def conditions(
    config: Config, dataset: Dataset, benchmarks: Sequence[BenchmarkRunner], moves: Moves
) -> str:
    """Returns a fingerprint of all that an evaluation depends on, apart from the policy.

    Its first part covers what is asked, its second how the answers are graded, and any third the
    columns that the user's code may read.
    """
    settings = config.eval.model_dump(
        exclude={"every": True, "best": True, "rewards": {"__all__": {"workers"}}}
    )
    for suite, benchmark in zip(settings["suites"], benchmarks, strict=True):
        suite["max_new_tokens"] = benchmark.max_new_tokens
    questions = [(q.turns, q.against) for benchmark in benchmarks for q in benchmark.questions]
    asked = moves.undone(settings), questions, dataset.fingerprint(held_out=True)
    functions = filter(None, [*(r.function for r in config.scorers), *config.environments])
    code = [list(files.values()) for files in function_digests(functions).values()]
    graded = code, [benchmark.labels for benchmark in benchmarks]
    rows = [question.row_json for benchmark in benchmarks for question in benchmark.questions]
    read = [(rows, dataset.rows_fingerprint(held_out=True))] if dataset.keeps_rows else []
    parts = asked, graded, *read
    return "-".join(hashlib.sha256(repr(part).encode()).hexdigest()[:16] for part in parts)


@dataclass(frozen=True)
class EvalSettings:
    table: EvalConfig
    temperature: float
    seed: int
    scorers: Sequence[RewardConfig]
    environments: Sequence[str]
    conditions: str

    @classmethod
    def of(cls, config: Config, conditions: str) -> Self:
        temperature, seed = config.eval_temperature, config.run.seed
        return cls(config.eval, temperature, seed, config.scorers, config.environments, conditions)

    @property
    def ranked(self) -> dict[str, int]:
        return tracked.ranked_metrics(self.table, self.scorers)


@dataclass
class Evaluation:
    metrics: Metrics = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def add(self, result: Result) -> None:
        is_suite = result.suite not in (tracked.HELD_OUT, tracked.EXAMPLES)
        prefix = f"eval/{result.suite}" if is_suite else "eval"
        self.results.append(result)
        self.metrics |= result.metrics(prefix)
        key = f"{prefix}/ungraded"
        self.metrics[key] = self.metrics.get(key, 0) + result.ungraded
        if is_suite:
            self.metrics[f"{prefix}/truncated"] = result.truncated


@dataclass
class Evaluator:
    _settings: EvalSettings
    _dataset: Dataset
    _benchmarks: Mapping[BenchmarkRunner, tuple[LocalModel, Graders]]  # each with the policy
    _collector: RolloutCollector
    _weights: WeightSync
    _learner: SupervisedLearner | None  # it measures held-out examples, if the data has those
    _journal_file: Path

    @property
    def has_work(self) -> bool:
        return bool(self._dataset.held_out or self._benchmarks)

    def is_due(self, step: int, last: bool) -> bool:
        every = self._settings.table.every
        return self.has_work and (last or (every is not None and step % every == 0))

    @cached_property
    def _ranges(self) -> dict[str, Ranges]:
        """This holds, for each suite, the ranges of its metrics in the evaluations so far."""
        ranges: dict[str, Ranges] = {}
        for record in read_lines(self._journal_file):
            if tracked.comparable(record["conditions"], self._settings.conditions):
                result = Result.model_validate(record)
                ranges[result.suite] = score_ranges(result.prompts, ranges.get(result.suite, {}))
        return ranges

    async def collect(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        version: int,
        empty: Counter[int] | None = None,
    ) -> list[Rollout]:
        """It uses the same seeds each time, so that only the policy changes the result."""
        settings = self._settings
        requests = [
            SampleRequest(index, prompt, seeds(samples, settings.seed, "eval", index))
            for index, prompt in enumerate(prompts)
        ]
        await self._weights.publish(version)
        return await self._collector.collect(requests, settings.temperature, version, empty=empty)

    def _prompts(self) -> Sequence[Prompt]:
        held_out = self._dataset.held_out
        if not self._learner:
            return held_out
        if not self._settings.table.rewards:
            return []
        about = self._dataset.store.column("prompt")[held_out.row_indices]
        firsts = np.sort(np.unique(about, return_index=True)[1])
        return [prompt for index in firsts if (prompt := held_out[index].prompt)]

    def _scores(self, rollout: Rollout) -> Scores:
        length = len(rollout.trajectory.token_ids)
        scores = {**finite(rollout.score.details), "response_length": length}
        return Scores(scores=scores | ({} if self._learner else {"reward": rollout.score.reward}))

    def _ungraded_scores(self, worst: Scores, prompt: Prompt) -> Scores:
        """A failed episode has no part in the metrics of other environments."""
        others = set(map(environment_title, self._settings.environments))
        others.discard(environment_title(prompt.environment))
        scores = worst.scores.items()
        return Scores(scores={k: v for k, v in scores if k.partition("/")[0] not in others})

    async def _held_out(self, prompts: Sequence[Prompt], version: int) -> Result:
        settings, empty = self._settings, Counter[int]()
        samples = settings.table.samples_per_prompt
        groups: list[list[Rollout]] = [[] for _ in prompts]
        for rollout in await self.collect(prompts, samples, version, empty):
            groups[rollout.group].append(rollout)
        graded = [list(map(self._scores, group)) for group in groups]
        names = dict.fromkeys(name for group in graded for one in group for name in one.scores)
        costs = [name for name in names if is_cost(name, settings.scorers)]
        earlier = self._ranges.get(tracked.HELD_OUT, {})
        worst = worst_scores(list(itertools.chain(*graded)), earlier, costs)
        worst = Scores(scores={k: v for k, v in worst.scores.items() if k != "response_length"})
        failures = [samples - count_episodes(group) - empty[at] for at, group in enumerate(groups)]
        scores = [
            group + [self._ungraded_scores(worst, prompt)] * count
            for group, prompt, count in zip(graded, prompts, failures, strict=True)
        ]
        main = settings.table.rewards[0].title if self._learner else "reward"
        if not settings.environments:
            passes = pass_at_k_scores(scores, main)
            scores = [[*group, passed] for group, passed in zip(scores, passes, strict=True)]
        ids = identities(json.dumps([p.text, *p.messages[:-1]]) for p in prompts)
        results = [
            PromptResult.of(ids[at], prompt.text, _answers(groups[at]), scores[at], failures[at])
            for at, prompt in enumerate(prompts)
            if scores[at]
        ]
        if not results:
            raise QuartetError("no reward applies to any held-out response")
        why = "ended before the policy's first turn, or " if settings.environments else ""
        note = f"{empty.total()} episodes {why}have no reward that applies, and are left out."
        return Result(
            suite=tracked.HELD_OUT,
            main=main,
            note=note if empty.total() else "",
            costs=costs,
            attempted=samples * len(prompts),
            ungraded=sum(failures),
            ungraded_as=worst if any(failures) else Scores(scores={}),
            prompts=results,
        )

    async def _examples(self, learner: SupervisedLearner, evaluation: Evaluation) -> None:
        held_out = self._dataset.held_out
        measured, rows = await learner.measure(held_out)
        if not (main := next((key for key in ("accuracy", "nll") if key in rows[0].scores), None)):
            # With no metric for each row, the journal must still know what was measured.
            whole = PromptResult(id="all", scores=finite({"loss": measured["loss"]}))
            result = Result(suite=tracked.EXAMPLES, main="loss", costs=["loss"], prompts=[whole])
            evaluation.results.append(result)
            evaluation.metrics |= {f"eval/{name}": value for name, value in measured.items()}
            return
        content = self._dataset.store.column("content")[held_out.row_indices]
        unscored = Counter(f"{digest:x}" for digest in content) - Counter(row.id for row in rows)
        worst = Scores(scores={})
        if unscored:
            # Only conditional SFT can lose rows, when a scorer fails. Its loss is an NLL.
            scores = worst_scores(rows, self._ranges.get(tracked.EXAMPLES, {}), ["nll"]).scores
            worst = Scores(scores=scores, weights={main: fmean(row.weight(main) for row in rows)})
            rows += [
                PromptResult.of(key, "", (), [worst], ungraded=1) for key in unscored.elements()
            ]
            for name in measured.keys() & {"loss", "loss/low", "loss/high"}:
                measured[name] += unscored.total() / len(rows) * (scores[main] - measured[name])
        result = Result(
            suite=tracked.EXAMPLES,
            main=main,
            costs=["nll"],
            attempted=len(rows),
            ungraded=unscored.total(),
            ungraded_as=worst,
            prompts=rows,
        )
        evaluation.add(result)
        # The main metric keeps its interval over rows, since a row's steps are not independent.
        by_row = {main, f"{main}/low", f"{main}/high"}
        is_finite = np.isfinite(measured[main])
        for name, value in measured.items():
            if not (is_finite and name in by_row):
                evaluation.metrics[f"eval/{name}"] = value

    async def evaluate(self, version: int) -> Evaluation:
        evaluation = Evaluation()
        if not self.has_work:
            return evaluation
        with span("evaluate", policy_version=version):
            if self._learner and self._dataset.held_out:
                await self._examples(self._learner, evaluation)
            if prompts := self._prompts():
                evaluation.add(await self._held_out(prompts, version))
            for benchmark, (policy, graders) in self._benchmarks.items():
                await self._weights.publish(version)
                answers = await benchmark.generate(policy, version)
                earlier = self._ranges.get(benchmark.suite.title, {})
                evaluation.add(await benchmark.grade(answers, graders, earlier))
        for result in evaluation.results:
            earlier = self._ranges.get(result.suite, {})
            self._ranges[result.suite] = score_ranges(result.prompts, earlier)
        is_named = self._settings.table.best not in ("auto", "none")
        if is_named and not tracked.main_metric(self._settings.ranked, evaluation.metrics):
            keys = [key[5:] for key in evaluation.metrics if not key.endswith(("/low", "/high"))]
            raise InputError(f"eval.best must be one of {', '.join(keys)}")
        return evaluation


def _answers(group: Sequence[Rollout]) -> list[str]:
    """Returns the answers of the group's first rollout, turn by turn."""
    if not group:
        return []
    if not (dialogue := group[0].dialogue):
        return [group[0].trajectory.text]
    return [format_message(message) for message in dialogue.messages[1:]]
