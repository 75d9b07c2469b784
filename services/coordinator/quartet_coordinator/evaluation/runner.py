"""Runs one suite: reads its questions, samples the policy's answers, and grades them."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import ValidationError

from quartet.client.rollout import Sampling
from quartet.client.types import Group, Prompt, SampleRequest, Trajectory, seeds
from quartet.errors import BadRow, InputError, QuartetError
from quartet.reasoning import after_reasoning
from quartet_coordinator.chat.models import LocalModel
from quartet_coordinator.console import report
from quartet_coordinator.data.context import context_of
from quartet_coordinator.data.rows import ReadOptions, Row, read_rows
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.evaluation.saved_work import SavedWork
from quartet_coordinator.evaluation.suites import SUITES, reading
from quartet_coordinator.evaluation.suites.base import Answer, Graders, Question, Response
from quartet_coordinator.metrics.results import (
    PromptResult,
    Ranges,
    Result,
    Scores,
    identities,
    is_cost,
    pass_at_k_scores,
    worst_scores,
)
from quartet_coordinator.settings.agents import FrozenConfig
from quartet_coordinator.settings.data import DataConfig, DatasetConfig
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.settings.watching import SuiteConfig

# These leave room for separators, and for an answer that has more tokens when it is read again.
_SPARE_TOKENS = 256
_JUDGE_NOTE = (
    "The judge's prompts are Quartet's own, so these metrics cannot be compared with leaderboards."
)


def _final(answer: Answer) -> list[str]:
    """Returns each turn's text after its reasoning, which is empty if the reasoning never ends."""
    return [after_reasoning(text, getattr(text, "rendered_prompt", "")) or "" for text in answer]


def _response(
    prompt: str, text: str, ending: str, truncated: bool, ids: Sequence[int] = (), version: int = 0
) -> Response:
    response = Response(text)
    response.token_ids, response.version = ids, version
    response.ending, response.truncated, response.rendered_prompt = ending, truncated, prompt
    return response


async def _sample(
    policy: LocalModel, requests: Sequence[SampleRequest], sampling: Sampling, saved: SavedWork
) -> list[Response]:
    """Returns the responses, ordered by request and seed. Each group is saved as it ends."""

    def inputs(request: SampleRequest) -> object:
        prompt = request.prompt
        parts = prompt.token_ids.tobytes(), prompt.images or b""
        digests = [hashlib.sha256(part).hexdigest() for part in parts]
        return [digests, prompt.max_new_tokens, list(request.seeds), repr(sampling)]

    def kept(sampled: Trajectory) -> object:
        ids = sampled.token_ids.tolist()
        ending = policy.encoder.stop_texts.get(ids[-1], "")
        return sampled.text, ending, not sampled.stopped, ids, sampled.policy_version

    def on_groups(groups: list[Group], to_come: int) -> None:
        for group in groups:
            results[group.request.group] = list(map(kept, group.trajectories))
            saved.put(inputs(group.request), results[group.request.group])

    results: dict[int, Any] = {request.group: saved.get(inputs(request)) for request in requests}
    missing = [request for request in requests if results[request.group] is None]
    await policy.sampler.generate(missing, sampling, lambda: on_groups)
    responses = []
    for request in requests:
        prompt = policy.encoder.decode(request.prompt.token_ids.tolist())
        responses += [_response(prompt, *result) for result in results[request.group]]
    return responses


@dataclass(frozen=True)
class BenchmarkSettings:
    data: DataConfig
    rewards: Sequence[RewardConfig]
    frozen: Sequence[FrozenConfig]
    stop: Sequence[str]
    seed: int

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.data, config.rewards, config.frozen, config.rollout.stop, config.run.seed)


class BenchmarkRunner:
    def __init__(
        self, suite: SuiteConfig, settings: BenchmarkSettings, source: DatasetConfig | None = None
    ) -> None:
        self.suite, self._settings = suite, settings
        self.benchmark = benchmark = SUITES[suite.suite]
        limit = suite.max_new_tokens
        self.max_new_tokens = benchmark.max_new_tokens if limit == "auto" else limit
        if benchmark.judged != bool(suite.judge):
            raise InputError(f"{suite.suite} {'needs a' if benchmark.judged else 'has no'} judge")
        if suite.against and not benchmark.judged:
            raise InputError(f"{suite.suite} has no use for answers to be judged against")
        if suite.suite == "reward" and not settings.rewards:
            raise InputError("the suite reward needs a scorer, from --reward or [[rewards]]")
        fields = settings.data.model_dump(include={"images_key", "images_folder"}) | suite.fields
        try:
            self._source = source = source or DatasetConfig.model_validate(fields)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise InputError(f"eval.suites.fields cannot have {key}") from None
        rows = read_rows(suite.data, source.eval_split, source)
        self._rows = list(itertools.islice(rows, suite.rows))
        if not self._rows:
            raise InputError(f"{suite.data} has no rows")
        baselines = reading.answers_to(self._rows, suite.against, source) if suite.against else None
        self.questions: list[Question] = []
        for index, row in enumerate(self._rows):
            with reading.blaming_row(row):
                against = next(iter(baselines[index]), ()) if baselines else None
                self.questions.append(self._question(row, against))

    def _question(self, row: Row, against: Answer | None) -> Question:
        """`against` is the row's answer in `suite.against`, and is None without such a file."""
        rewards = self._settings.rewards if self.suite.suite == "reward" else ()
        rules = [reward.rule for reward in rewards if reward.rule]
        reads_row = any(reward.function or reward.is_custom for reward in rewards)
        row = replace(row, options=ReadOptions(rules=rules, keeps_row=reads_row))
        for rule in rules:
            row.check_label(rule)
        turns, label = reading.turns_of(row), self.benchmark.label(row)
        question = Question(row.id, turns, label, (), context_of(row), row.row_json)
        if self.benchmark.needs_baseline:
            if against is None:
                if not (row.has(self._source.response_key) or row.has("output")):
                    raise BadRow("it has no answer to beat; name a file of those with `against`")
                against = reading.answer_of(row)
            if len(against) != len(question.turns):
                raise BadRow(f"{self.suite.against or 'it'} lacks an answer to each of its turns")
        return replace(question, against=_final(against or ()))

    @property
    def labels(self) -> list[str]:
        """These are the texts that the answers are graded against, one for each question."""
        return [
            row.label_json if self.suite.suite == "ifeval" else str(question.label)
            for row, question in zip(self._rows, self.questions, strict=True)
        ]

    def longest(self, encoder: Encoder) -> int:
        """Returns the most tokens that the policy can need, and checks that each question fits."""
        longest = 2
        for row, question in zip(self._rows, self.questions, strict=True):
            turns = len(question.turns)
            with reading.blaming_row(row):
                row_encoder = encoder.of_row(row)
                if row_encoder.images and turns > 1:
                    raise BadRow("a question with images can have only one turn")
                asked = sum(len(row_encoder.prompt(t, 0, "").token_ids) for t in question.turns)
            needed = asked + turns * self.max_new_tokens + (turns - 1) * _SPARE_TOKENS
            longest = max(longest, needed)
        return min(longest, encoder.max_length)

    def given_answers(self, name: str) -> list[list[Answer]]:
        given = reading.answers_to(self._rows, name, self._source)
        for row, question, answers in zip(self._rows, self.questions, given, strict=True):
            if not answers:
                raise InputError(f"{row.where}: no row of {name} has its id or its exact prompt")
            if any(len(answer) != len(question.turns) for answer in answers):
                raise InputError(f"{row.where}: {name} lacks an answer to each of its turns")
        return given

    async def generate(
        self, policy: LocalModel, version: int, saved: SavedWork | None = None
    ) -> list[list[Answer]]:
        """Samples with the same seeds each time. An answer with no room in the context is empty."""
        suite, settings, stop_ids = self.suite, self._settings, tuple(policy.encoder.stop_texts)
        temperature = float(suite.samples > 1) if suite.temperature == "auto" else suite.temperature
        sampling = Sampling(temperature, stop_ids, tuple(settings.stop), version)
        answers = [[list[str]() for _ in range(suite.samples)] for _ in self.questions]
        for turn in range(max(len(question.turns) for question in self.questions)):
            requests: list[SampleRequest] = []
            waiting: list[list[str]] = []
            for row, question, samples in zip(self._rows, self.questions, answers, strict=True):
                if turn >= len(question.turns):
                    continue
                turn_seeds = seeds(suite.samples, settings.seed, question.line, turn)
                # First turns share their prompt.
                for offset, group in enumerate([[s] for s in samples] if turn else [samples]):
                    prompt = self._prompt(policy, row, question, group[0])
                    room = min(self.max_new_tokens, policy.max_length - len(prompt.token_ids))
                    if room < 1:
                        for sample in group:
                            sample.append(_response("", "", "", truncated=True))
                        continue
                    prompt = replace(prompt, max_new_tokens=room)
                    group_seeds = turn_seeds[offset : offset + len(group)]
                    requests.append(SampleRequest(len(requests), prompt, group_seeds))
                    waiting += group
            responses = await _sample(policy, requests, sampling, saved or SavedWork())
            for sample, response in zip(waiting, responses, strict=True):
                sample.append(response)
        return [list(samples) for samples in answers]

    def _prompt(self, policy: LocalModel, row: Row, question: Question, answer: Answer) -> Prompt:
        if not answer:
            return policy.encoder.of_row(row).prompt(question.turns[0], 0, "")
        first = policy.encoder.of_row(row).conversation(question.turns[0])
        later = question.later_messages(_final(answer))
        return Prompt.of_ids(policy.template.opening(first.plus(*later)), 0)

    async def grade(
        self, answers: Sequence[Sequence[Answer]], graders: Graders, earlier: Ranges
    ) -> Result:
        """`earlier` holds the ranges of the metrics in a run's earlier evaluations."""
        benchmark, pairs = self.benchmark, zip(self.questions, answers, strict=True)
        items = [
            (question, answer if benchmark.grades_thinking else _final(answer))
            for question, samples in pairs
            for answer in samples
        ]
        outcomes = await benchmark.grade(graders, items)
        failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if 2 * len(failures) > len(outcomes):
            raise QuartetError(
                f"{self.suite.title}: {len(failures)} of {len(outcomes)} answers could not be "
                f"graded. The first: {failures[0]}"
            )
        if failures:
            report(f"{self.suite.title}: an answer could not be graded, since {failures[0]}")
        remaining = iter(outcomes)
        by_question = (itertools.islice(remaining, len(samples)) for samples in answers)
        graded = [[s for s in part if isinstance(s, Scores)] for part in by_question]
        return self._result(answers, graded, earlier)

    def _result(
        self, answers: Sequence[Sequence[Answer]], graded: Sequence[list[Scores]], earlier: Ranges
    ) -> Result:
        """`graded` holds, for each question, the scores of its answers that could be graded."""
        benchmark, main, frozen = self.benchmark, self.benchmark.main, self._settings.frozen
        ids = identities(json.dumps(question.turns) for question in self.questions)
        means = [PromptResult.of(ids[i], "", (), part) for i, part in enumerate(graded) if part]
        finished = {prompt.id: prompt for prompt in benchmark.finish(means)}
        names = {name for prompt in finished.values() for name in prompt.scores}
        if main not in names:
            report(f"{self.suite.title} has no {main}: too few of its answers are of like length")
            main = benchmark.fallback_metric
        costs = [name for name in sorted(names) if is_cost(name, self._settings.rewards)]
        lowest = worst_scores(list(itertools.chain(*graded)), earlier, costs)

        def worst(question: Question) -> Scores:
            bound = benchmark.worst(question) if benchmark.worst else lowest
            scores = {name: value for name, value in bound.scores.items() if name in names}
            return Scores(scores=scores, weights=bound.weights)

        failed = [
            [worst(question)] * (len(samples) - len(scores))
            for question, samples, scores in zip(self.questions, answers, graded, strict=True)
        ]
        attempts = [[*ok, *lost] for ok, lost in zip(graded, failed, strict=True)]
        passes = pass_at_k_scores(attempts, main)
        prompts = []
        for i, (key, question) in enumerate(zip(ids, self.questions, strict=True)):
            parts: list[Scores] = [finished[key]] if graded[i] else []
            parts += failed[i] if benchmark.judged else [*failed[i], passes[i]]
            first_answer, ungraded = answers[i][0], len(failed[i])
            prompts.append(PromptResult.of(key, question.text, first_answer, parts, ungraded))
        stand_ins, every_answer = list(itertools.chain(*failed)), list(itertools.chain(*answers))
        unscored = sum(not scores.scores for scores in itertools.chain(*graded))
        note = f"{unscored} responses have no reward that applies, and are left out."
        return Result(
            suite=self.suite.title,
            main=main,
            judge=next((model.model for model in frozen if model.name == self.suite.judge), ""),
            note=_JUDGE_NOTE if benchmark.judged else note if unscored else "",
            costs=costs,
            shares=[main] if benchmark.judged else [],
            attempted=len(every_answer),
            ungraded=len(stand_ins),
            ungraded_as=max(stand_ins, key=lambda s: len(s.scores), default=Scores(scores={})),
            truncated=sum(any(getattr(r, "truncated", False) for r in a) for a in every_answer),
            prompts=prompts,
        )
