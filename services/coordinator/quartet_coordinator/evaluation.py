"""Held-out data and suites: a method's loss and figures, and the marks of what is sampled."""

import hashlib
import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from quartet.errors import InputError
from quartet.telemetry.spans import span
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.metrics import Metrics
from quartet_coordinator.plan import Plan
from quartet_coordinator.player import Player
from quartet_coordinator.results import Answered, Marks, Result, finite, identities, with_passes
from quartet_coordinator.student import Student
from quartet_coordinator.suites import SUITES
from quartet_coordinator.suites.base import Graders
from quartet_coordinator.team import Team
from quartet_coordinator.types import Attempt, Episode, Prompt, spoken

HELD_OUT, EXAMPLES = "held-out", "examples"


def watched_figures(config: Config) -> dict[str, int]:
    """Those that are measured but never trained on, by their keys after `eval/`. Each is 1 if
    more is better, and else -1.
    """
    suites = (own for own in config.eval.suites if own.suite != "reward")
    figures = {f"{own.title}/{SUITES[own.suite].main}": 1 for own in suites}
    return figures | {own.title: -1 if own.weight < 0 else 1 for own in config.eval.rewards}


def main_figure(config: Config, metrics: Collection[str]) -> tuple[str, int] | None:
    """The one that the best checkpoint is kept by, with its sign."""
    signs = watched_figures(config) | {"reward": 1}
    signs |= {f"{own.title}/reward": 1 for own in config.eval.suites} | {"loss": -1, "nll": -1}
    names = signs if config.eval.best in ("auto", "none") else [config.eval.best]
    return next(((own, signs.get(own, 1)) for own in names if f"eval/{own}" in metrics), None)


def conditions(plan: Plan) -> str:
    """A fingerprint of all that an evaluation depends on, but for the policy."""
    settings = plan.config.eval.model_dump(exclude={"every", "best"})
    questions = [(own.turns, own.against) for exam in plan.exams for own in exam.questions]
    facts = settings, questions, plan.dataset.fingerprint(held_out=True)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@dataclass
class Evaluation:
    metrics: Metrics = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)


class Evaluator:
    def __init__(self, plan: Plan, player: Player, team: Team, student: Student | None) -> None:
        self._config, self._dataset, self._exams = plan.config, plan.dataset, plan.exams
        self._player, self._team = player, team
        self._student = None if ALGORITHMS[plan.config.algorithm].samples else student

    def is_due(self, step: int, last: bool) -> bool:
        every = self._config.eval.every
        scheduled = last or (every is not None and step % every == 0)
        return bool(self._dataset.held_out or self._exams) and scheduled

    async def play(self, prompts: Sequence[Prompt], samples: int, version: int) -> list[Episode]:
        """With the same seeds each time, so that only the policy changes the result."""
        config = self._config
        attempts = [
            Attempt(place, prompt, seeds(samples, config.run.seed, "eval", place))
            for place, prompt in enumerate(prompts)
        ]
        await self._team.weights.publish(version)
        return await self._player.play(attempts, config.eval_temperature, version)

    def _prompts(self) -> Sequence[Prompt]:
        held_out = self._dataset.held_out
        if not self._student:
            return held_out
        about = self._dataset.store.column("about")[held_out.slots]
        firsts = (
            np.sort(np.unique(about, return_index=True)[1]) if self._config.eval.rewards else ()
        )
        return [prompt for index in firsts if (prompt := held_out[index].prompt)]

    def _marks(self, episode: Episode) -> Marks:
        scores = {
            **finite(episode.score.details),
            "response_length": len(episode.trajectory.token_ids),
        }
        return Marks(scores=scores | ({} if self._student else {"reward": episode.score.reward}))

    async def _held_out(self, prompts: Sequence[Prompt], version: int) -> Result:
        episodes = await self.play(prompts, self._config.eval.samples_per_prompt, version)
        groups = [list(own) for _, own in itertools.groupby(episodes, lambda e: e.group)]
        ids = identities(json.dumps([own.text, *own.messages[:-1]]) for own in prompts)
        main = self._config.eval.rewards[0].title if self._student else "reward"
        marks: Sequence[Sequence[Marks]] = [list(map(self._marks, group)) for group in groups]
        if not self._config.environments:
            marks = with_passes(marks, main)
        answered = [
            Answered.of(ids[first.group], first.prompt.text, _answers(first), own)
            for (first, *_), own in zip(groups, marks, strict=True)
        ]
        costs = [name for name, sign in watched_figures(self._config).items() if sign < 0]
        return Result(suite=HELD_OUT, main=main, costs=costs, prompts=answered)

    async def _examples(self, student: Student, found: Evaluation) -> None:
        measured, rows = await student.measure(self._dataset.held_out)
        if main := next((name for name in ("accuracy", "nll") if name in rows[0].scores), None):
            found.results.append(Result(suite=EXAMPLES, main=main, costs=["nll"], prompts=rows))
            found.metrics |= found.results[-1].metrics("eval")
        else:
            # With no figure for each row, the journal must still know what was measured.
            whole = Answered(id="all", scores=finite({"loss": measured["loss"]}))
            found.results.append(
                Result(suite=EXAMPLES, main="loss", costs=["loss"], prompts=[whole])
            )
        found.metrics |= {f"eval/{name}": value for name, value in measured.items()}

    async def evaluate(self, version: int) -> Evaluation:
        found = Evaluation()
        if not (self._dataset.held_out or self._exams):
            return found
        with span("evaluate", policy_version=version):
            if self._student and self._dataset.held_out:
                await self._examples(self._student, found)
            if prompts := self._prompts():
                found.results.append(result := await self._held_out(prompts, version))
                found.metrics |= result.metrics("eval")
            for exam in self._exams:
                await self._team.weights.publish(version)
                graders = Graders(self._team.scorers, self._team.frozen.get(exam.suite.judge or ""))
                result = await exam.grade(await exam.put_to(self._team.policy, version), graders)
                found.results.append(result)
                found.metrics |= result.metrics(f"eval/{result.suite}")
                found.metrics[f"eval/{result.suite}/ungraded"] = result.ungraded
        if self._config.eval.best not in ("auto", "none") and not main_figure(
            self._config, found.metrics
        ):
            keys = [key[5:] for key in found.metrics if not key.endswith(("/low", "/high"))]
            raise InputError(f"eval.best must be one of {', '.join(keys)}")
        return found


def _answers(episode: Episode) -> list[str]:
    if not episode.dialogue:
        return [episode.trajectory.text]
    return [spoken(message) for message in episode.dialogue.messages[1:]]
