"""Held-out data and suites: a method's loss and figures, and the marks of what is sampled."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import numpy as np

from quartet.client.types import Prompt, SampleRequest
from quartet.errors import InputError
from quartet.telemetry.spans import span
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.evaluation.suites.base import Graders
from quartet_coordinator.evaluation.tracked import (
    EXAMPLES,
    HELD_OUT,
    main_metric,
)
from quartet_coordinator.metrics.results import (
    PromptResult,
    Ranges,
    Result,
    Scores,
    finite,
    identities,
    is_cost,
    pass_marks,
    score_ranges,
    worst_marks,
)
from quartet_coordinator.metrics.step import Metrics, count_episodes
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.settings.agents import environment_title
from quartet_coordinator.storage.code import function_digests
from quartet_coordinator.storage.journal import read_lines
from quartet_coordinator.training.collector import RolloutCollector
from quartet_coordinator.training.supervised_learner import SupervisedLearner
from quartet_coordinator.types import Rollout, spoken


def conditions(plan: Preflight) -> str:
    """A fingerprint of all that an evaluation depends on, but for the policy.

    Its first part covers what is asked, and its second how the answers are graded.
    """
    config = plan.config
    settings = config.eval.model_dump(
        exclude={"every": True, "best": True, "rewards": {"__all__": {"workers"}}}
    )
    for suite, exam in zip(settings["suites"], plan.exams, strict=True):
        suite["max_new_tokens"] = exam.max_new_tokens
    questions = [(own.turns, own.against) for exam in plan.exams for own in exam.questions]
    asked = settings, questions, plan.dataset.fingerprint(held_out=True)
    functions = filter(None, [*(own.function for own in config.scorers), *config.environments])
    code = [list(files.values()) for files in function_digests(functions).values()]
    graded = code, [exam.labels for exam in plan.exams]
    return "-".join(hashlib.sha256(repr(own).encode()).hexdigest()[:16] for own in (asked, graded))


def comparable(earlier: str, current: str) -> bool:
    """Whether two evaluations had the same conditions, as far as the earlier one recorded them."""
    return current.startswith(earlier)


@dataclass
class Evaluation:
    metrics: Metrics = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def add(self, result: Result) -> None:
        is_suite = result.suite not in (HELD_OUT, EXAMPLES)
        prefix = f"eval/{result.suite}" if is_suite else "eval"
        self.results.append(result)
        self.metrics |= result.metrics(prefix)
        key = f"{prefix}/ungraded"
        self.metrics[key] = self.metrics.get(key, 0) + result.ungraded
        if is_suite:
            self.metrics[f"{prefix}/truncated"] = result.truncated


class Evaluator:
    def __init__(
        self,
        plan: Preflight,
        player: RolloutCollector,
        team: Services,
        student: SupervisedLearner | None,
    ) -> None:
        self._config, self._dataset, self._exams = plan.config, plan.dataset, plan.exams
        self._player, self._team = player, team
        self._journal_file, self.conditions = plan.folder.evaluations, conditions(plan)
        self._student = None if ALGORITHMS[plan.config.algorithm].samples else student

    @property
    def has_work(self) -> bool:
        return bool(self._dataset.held_out or self._exams)

    def is_due(self, step: int, last: bool) -> bool:
        every = self._config.eval.every
        return self.has_work and (last or (every is not None and step % every == 0))

    @cached_property
    def _ranges(self) -> dict[str, Ranges]:
        """For each suite, the ranges of its figures in the run's evaluations so far."""
        ranges: dict[str, Ranges] = {}
        for record in read_lines(self._journal_file):
            if comparable(record["conditions"], self.conditions):
                result = Result.model_validate(record)
                ranges[result.suite] = score_ranges(result.prompts, ranges.get(result.suite, {}))
        return ranges

    async def play(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        version: int,
        empty: Counter[int] | None = None,
    ) -> list[Rollout]:
        """With the same seeds each time, so that only the policy changes the result."""
        config = self._config
        attempts = [
            SampleRequest(place, prompt, seeds(samples, config.run.seed, "eval", place))
            for place, prompt in enumerate(prompts)
        ]
        await self._team.weights.publish(version)
        return await self._player.play(attempts, config.eval_temperature, version, empty=empty)

    def _prompts(self) -> Sequence[Prompt]:
        held_out = self._dataset.held_out
        if not self._student:
            return held_out
        about = self._dataset.store.column("about")[held_out.slots]
        firsts = (
            np.sort(np.unique(about, return_index=True)[1]) if self._config.eval.rewards else ()
        )
        return [prompt for index in firsts if (prompt := held_out[index].prompt)]

    def _marks(self, episode: Rollout) -> Scores:
        scores = {
            **finite(episode.score.details),
            "response_length": len(episode.trajectory.token_ids),
        }
        return Scores(scores=scores | ({} if self._student else {"reward": episode.score.reward}))

    def _ungraded_marks(self, worst: Scores, prompt: Prompt) -> Scores:
        """A failed episode has no part in the figures of other environments."""
        others = set(map(environment_title, self._config.environments))
        others.discard(environment_title(prompt.environment))
        scores = worst.scores.items()
        return Scores(scores={k: own for k, own in scores if k.partition("/")[0] not in others})

    async def _held_out(self, prompts: Sequence[Prompt], version: int) -> Result:
        config, samples, empty = self._config, self._config.eval.samples_per_prompt, Counter[int]()
        groups: list[list[Rollout]] = [[] for _ in prompts]
        for episode in await self.play(prompts, samples, version, empty):
            groups[episode.group].append(episode)
        graded = [list(map(self._marks, group)) for group in groups]
        names = dict.fromkeys(name for marks in graded for own in marks for name in own.scores)
        costs = [name for name in names if is_cost(name, config.scorers)]
        earlier = self._ranges.get(HELD_OUT, {})
        worst = worst_marks([own for marks in graded for own in marks], earlier, costs)
        worst = Scores(scores={k: own for k, own in worst.scores.items() if k != "response_length"})
        failures = [samples - count_episodes(own) - empty[at] for at, own in enumerate(groups)]
        marks = [
            own + [self._ungraded_marks(worst, prompt)] * count
            for own, prompt, count in zip(graded, prompts, failures, strict=True)
        ]
        main = config.eval.rewards[0].title if self._student else "reward"
        if not config.environments:
            passes = pass_marks(marks, main)
            marks = [[*own, passed] for own, passed in zip(marks, passes, strict=True)]
        ids = identities(json.dumps([own.text, *own.messages[:-1]]) for own in prompts)
        answered = [
            PromptResult.of(ids[at], prompt.text, _answers(groups[at]), marks[at], failures[at])
            for at, prompt in enumerate(prompts)
            if marks[at]
        ]
        return Result(
            suite=HELD_OUT,
            main=main,
            note=f"{empty.total()} episodes ended before the policy's first turn, and are left out."
            * bool(empty.total()),
            costs=costs,
            attempted=samples * len(prompts),
            ungraded=sum(failures),
            ungraded_as=worst if any(failures) else Scores(scores={}),
            prompts=answered,
        )

    async def _examples(self, student: SupervisedLearner, found: Evaluation) -> None:
        held_out = self._dataset.held_out
        measured, rows = await student.measure(held_out)
        if not (main := next((own for own in ("accuracy", "nll") if own in rows[0].scores), None)):
            # With no figure for each row, the journal must still know what was measured.
            whole = PromptResult(id="all", scores=finite({"loss": measured["loss"]}))
            found.results.append(
                Result(suite=EXAMPLES, main="loss", costs=["loss"], prompts=[whole])
            )
            found.metrics |= {f"eval/{name}": value for name, value in measured.items()}
            return
        content = self._dataset.store.column("content")[held_out.slots]
        unscored = Counter(f"{own:x}" for own in content) - Counter(row.id for row in rows)
        worst = Scores(scores={})
        if unscored:
            # Only conditional SFT can lose rows, when a scorer fails. Its loss is an NLL.
            scores = worst_marks(rows, self._ranges.get(EXAMPLES, {}), ["nll"]).scores
            worst = Scores(scores=scores, weights={main: fmean(row.weight(main) for row in rows)})
            rows += [
                PromptResult.of(own, "", (), [worst], ungraded=1) for own in unscored.elements()
            ]
            for name in measured.keys() & {"loss", "loss/low", "loss/high"}:
                measured[name] += unscored.total() / len(rows) * (scores[main] - measured[name])
        result = Result(
            suite=EXAMPLES,
            main=main,
            costs=["nll"],
            attempted=len(rows),
            ungraded=unscored.total(),
            ungraded_as=worst,
            prompts=rows,
        )
        found.add(result)
        # The main figure keeps its interval over rows, since a row's steps are not independent.
        by_row = {main, f"{main}/low", f"{main}/high"}
        is_finite = np.isfinite(measured[main])
        found.metrics |= {
            f"eval/{name}": own
            for name, own in measured.items()
            if not (is_finite and name in by_row)
        }

    async def evaluate(self, version: int) -> Evaluation:
        found = Evaluation()
        if not self.has_work:
            return found
        with span("evaluate", policy_version=version):
            if self._student and self._dataset.held_out:
                await self._examples(self._student, found)
            if prompts := self._prompts():
                found.add(await self._held_out(prompts, version))
            for exam in self._exams:
                await self._team.weights.publish(version)
                graders = Graders(self._team.scorers, self._team.frozen.get(exam.suite.judge or ""))
                answers = await exam.generate(self._team.policy, version)
                earlier = self._ranges.get(exam.suite.title, {})
                found.add(await exam.grade(answers, graders, earlier))
        for own in found.results:
            self._ranges[own.suite] = score_ranges(own.prompts, self._ranges.get(own.suite, {}))
        if self._config.eval.best not in ("auto", "none") and not main_metric(
            self._config, found.metrics
        ):
            keys = [key[5:] for key in found.metrics if not key.endswith(("/low", "/high"))]
            raise InputError(f"eval.best must be one of {', '.join(keys)}")
        return found


def _answers(group: Sequence[Rollout]) -> list[str]:
    """Those of the group's first episode, turn by turn."""
    if not group:
        return []
    if not (dialogue := group[0].dialogue):
        return [group[0].trajectory.text]
    return [spoken(message) for message in dialogue.messages[1:]]
