"""A suite with its questions: put to the policy, graded, and summed up."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from quartet.client.rollout import Sampling
from quartet.client.types import Group, Prompt, SampleRequest
from quartet.errors import BadRow, InputError, QuartetError
from quartet.reasoning import after_reasoning
from quartet_coordinator.chat.models import LocalModel
from quartet_coordinator.console import report
from quartet_coordinator.data.context import context_of
from quartet_coordinator.data.rows import Row, read_rows
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.evaluation.saved_work import SavedWork
from quartet_coordinator.evaluation.suites import SUITES
from quartet_coordinator.evaluation.suites.base import Answer, Graders, Question, Response
from quartet_coordinator.evaluation.suites.reading import answer_of, answers_to, naming, turns_of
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
from quartet_coordinator.settings.data import DatasetConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.settings.watching import SuiteConfig

# For the separators around a later turn, and an answer that has more tokens when read again.
_SPARE_TOKENS = 256
_OWN_PROMPTS = (
    "The judge's prompts are Quartet's own, so these figures cannot be compared with leaderboards."
)


def _final(answer: Answer) -> list[str]:
    """Each turn's text after its reasoning, which is empty if the reasoning never ends."""
    return [after_reasoning(own, getattr(own, "rendered_prompt", "")) or "" for own in answer]


def _response(text: str, ending: str = "", truncated: bool = False, prompt: str = "") -> Response:
    response = Response(text)
    response.ending, response.truncated, response.rendered_prompt = ending, truncated, prompt
    return response


async def _sample(
    policy: LocalModel, attempts: Sequence[SampleRequest], sampling: Sampling, saved: SavedWork
) -> list[Response]:
    """Responses in the order of the attempts and their seeds. Each group is saved as it ends."""

    def inputs(attempt: SampleRequest) -> object:
        prompt = attempt.prompt
        digests = [
            hashlib.sha256(own).hexdigest()
            for own in (prompt.token_ids.tobytes(), prompt.images or b"")
        ]
        return [digests, prompt.max_new_tokens, list(attempt.seeds), repr(sampling)]

    def on_groups(groups: list[Group], to_come: int) -> None:
        for group in groups:
            found[group.request.group] = [
                (own.text, stop_texts.get(int(own.token_ids[-1]), ""), not own.stopped)
                for own in group.trajectories
            ]
            saved.put(inputs(group.request), found[group.request.group])

    stop_texts = policy.encoder.stop_texts
    found: dict[int, Any] = {attempt.group: saved.get(inputs(attempt)) for attempt in attempts}
    missing = [attempt for attempt in attempts if found[attempt.group] is None]
    await policy.sampler.generate(missing, sampling, lambda: on_groups)
    responses = []
    for attempt in attempts:
        prompt = policy.encoder.decode(attempt.prompt.token_ids.tolist())
        responses += [_response(text, end, cut, prompt) for text, end, cut in found[attempt.group]]
    return responses


class BenchmarkRunner:
    def __init__(
        self, suite: SuiteConfig, config: Config, source: DatasetConfig | None = None
    ) -> None:
        self.suite, self._config, self.benchmark = suite, config, SUITES[suite.suite]
        limit = suite.max_new_tokens
        self.max_new_tokens = self.benchmark.max_new_tokens if limit == "auto" else limit
        if self.benchmark.judged != bool(suite.judge):
            raise InputError(
                f"{suite.suite} {'needs a' if self.benchmark.judged else 'has no'} judge"
            )
        if suite.against and not self.benchmark.judged:
            raise InputError(f"{suite.suite} has no use for answers to be judged against")
        if suite.suite == "reward" and not config.rewards:
            raise InputError("the suite reward needs a scorer, from --reward or [[rewards]]")
        shown = config.data.model_dump(include={"images_key", "images_folder"})
        try:
            self._source = source = source or DatasetConfig.model_validate(
                {**shown, **suite.fields}
            )
        except ValidationError as error:
            raise InputError(
                f"eval.suites.fields cannot have {error.errors()[0]['loc'][0]}"
            ) from None
        rows = read_rows(suite.data, source.eval_split, source)
        self._rows = list(itertools.islice(rows, suite.rows))
        if not self._rows:
            raise InputError(f"{suite.data} has no rows")
        rivals = answers_to(self._rows, suite.against, source) if suite.against else None
        rules = [own.rule for own in config.rewards if own.rule and suite.suite == "reward"]
        self.questions: list[Question] = []
        for number, row in enumerate(self._rows):
            with naming(row):
                for rule in rules:
                    row.check_label(rule)
                question = Question(row.id, turns_of(row), self.benchmark.label(row))
                question = replace(question, context=context_of(row))
                against = next(iter(rivals[number]), ()) if rivals else ()
                if self.benchmark.needs_rival:
                    if not (rivals or row.has(source.response_key) or row.has("output")):
                        raise BadRow(
                            "it has no answer to beat; name a file of those with `against`"
                        )
                    against = against if rivals else answer_of(row)
                    if len(against) != len(question.turns):
                        raise BadRow(
                            f"{suite.against or 'it'} lacks an answer to each of its turns"
                        )
                self.questions.append(replace(question, against=_final(against)))

    @property
    def labels(self) -> list[str]:
        """What each question's answer is held to, as text."""
        return [
            row.label_json if self.suite.suite == "ifeval" else str(question.label)
            for row, question in zip(self._rows, self.questions, strict=True)
        ]

    def longest(self, encoder: Encoder) -> int:
        """The most tokens that the policy can need. It also checks that each question fits."""
        longest = 2
        for row, question in zip(self._rows, self.questions, strict=True):
            with naming(row):
                seeing = encoder.of_row(row)
                if seeing.images and len(question.turns) > 1:
                    raise BadRow("a question with images can have only one turn")
                asked = sum(len(seeing.prompt(own, 0, "").token_ids) for own in question.turns)
            turns = len(question.turns)
            needed = asked + turns * self.max_new_tokens + (turns - 1) * _SPARE_TOKENS
            longest = max(longest, needed)
        return min(longest, encoder.max_length)

    def given_answers(self, name: str) -> list[list[Answer]]:
        found = answers_to(self._rows, name, self._source)
        for row, question, answers in zip(self._rows, self.questions, found, strict=True):
            if not answers:
                raise InputError(f"{row.where}: no row of {name} has its id or its exact prompt")
            if any(len(own) != len(question.turns) for own in answers):
                raise InputError(f"{row.where}: {name} lacks an answer to each of its turns")
        return list(found)

    async def generate(
        self, policy: LocalModel, version: int, saved: SavedWork | None = None
    ) -> list[list[Answer]]:
        """With the same seeds each time. An answer that has no room in the context is empty."""
        suite, encoder, rollout = self.suite, policy.encoder, self._config.rollout
        temperature = float(suite.samples > 1) if suite.temperature == "auto" else suite.temperature
        sampling = Sampling(temperature, tuple(encoder.stop_texts), tuple(rollout.stop), version)
        answers: list[list[list[str]]] = [
            [[] for _ in range(suite.samples)] for _ in self.questions
        ]
        for turn in range(max(len(question.turns) for question in self.questions)):
            attempts: list[SampleRequest] = []
            waiting: list[list[str]] = []
            for row, question, samples in zip(self._rows, self.questions, answers, strict=True):
                own = seeds(suite.samples, self._config.run.seed, question.line, turn)
                # First turns share their prompt.
                parts = [[sample] for sample in samples] if turn else [samples]
                for place, part in enumerate(parts if turn < len(question.turns) else []):
                    prompt = self._prompt(policy, row, question, part[0])
                    left = policy.max_length - len(prompt.token_ids)
                    if (room := min(self.max_new_tokens, left)) < 1:
                        for sample in part:
                            sample.append(_response("", truncated=True))
                        continue
                    prompt = replace(prompt, max_new_tokens=room)
                    attempts.append(
                        SampleRequest(len(attempts), prompt, own[place : place + len(part)])
                    )
                    waiting += part
            found = await _sample(policy, attempts, sampling, saved or SavedWork())
            for sample, response in zip(waiting, found, strict=True):
                sample.append(response)
        return [list(samples) for samples in answers]

    def _prompt(self, policy: LocalModel, row: Row, question: Question, said: Answer) -> Prompt:
        if not said:
            return policy.encoder.of_row(row).prompt(question.turns[0], 0, "")
        first = policy.encoder.of_row(row).conversation(question.turns[0])
        later = question.later_messages(_final(said))
        return Prompt.of_ids(policy.template.opening(first.plus(*later)), 0)

    async def grade(
        self, answers: Sequence[Sequence[Answer]], graders: Graders, earlier: Ranges
    ) -> Result:
        """`earlier` holds the ranges of the figures in a run's earlier evaluations."""
        benchmark, pairs = self.benchmark, zip(self.questions, answers, strict=True)
        items = [
            (question, answer if benchmark.grades_thinking else _final(answer))
            for question, samples in pairs
            for answer in samples
        ]
        found = await benchmark.grade(graders, items)
        failures = [own for own in found if isinstance(own, Exception)]
        if 2 * len(failures) > len(found):
            raise QuartetError(
                f"{self.suite.title}: {len(failures)} of {len(found)} answers could not be graded. "
                f"The first: {failures[0]}"
            )
        if failures:
            report(f"{self.suite.title}: an answer could not be graded, since {failures[0]}")
        remaining = iter(found)
        graded = [
            [own for own in itertools.islice(remaining, len(samples)) if isinstance(own, Scores)]
            for samples in answers
        ]
        return self._result(answers, graded, earlier)

    def _result(
        self, answers: Sequence[Sequence[Answer]], graded: Sequence[list[Scores]], earlier: Ranges
    ) -> Result:
        """`graded` holds, for each question, the marks of those answers that have any."""
        benchmark, main, frozen = self.benchmark, self.benchmark.main, self._config.frozen
        ids = identities(json.dumps(question.turns) for question in self.questions)
        means = [
            PromptResult.of(ids[at], "", (), marks) for at, marks in enumerate(graded) if marks
        ]
        finished = {own.id: own for own in benchmark.finish(means)}
        names = {name for own in finished.values() for name in own.scores}
        if main not in names:
            report(f"{self.suite.title} has no {main}: too few of its answers are of like length")
            main = benchmark.otherwise
        costs = [name for name in sorted(names) if is_cost(name, self._config.rewards)]
        lowest = worst_scores([own for marks in graded for own in marks], earlier, costs)

        def worst(question: Question) -> Scores:
            marks = benchmark.worst(question) if benchmark.worst else lowest
            scores = {name: own for name, own in marks.scores.items() if name in names}
            return Scores(scores=scores, weights=marks.weights)

        failed = [
            [worst(question)] * (len(samples) - len(marks))
            for question, samples, marks in zip(self.questions, answers, graded, strict=True)
        ]
        passes = pass_at_k_scores(
            [[*own, *lost] for own, lost in zip(graded, failed, strict=True)], main
        )
        prompts = []
        for at, (identity, question) in enumerate(zip(ids, self.questions, strict=True)):
            parts: list[Scores] = [finished[identity]] if graded[at] else []
            parts += failed[at] if benchmark.judged else [*failed[at], passes[at]]
            prompts.append(
                PromptResult.of(identity, question.text, answers[at][0], parts, len(failed[at]))
            )
        stand_ins = [own for lost in failed for own in lost]
        every_answer = [answer for samples in answers for answer in samples]
        return Result(
            suite=self.suite.title,
            main=main,
            judge=next((own.model for own in frozen if own.name == self.suite.judge), ""),
            note=_OWN_PROMPTS if benchmark.judged else "",
            costs=costs,
            shares=[main] * benchmark.judged,
            attempted=len(every_answer),
            ungraded=len(stand_ins),
            ungraded_as=max(stand_ins, key=lambda own: len(own.scores), default=Scores(scores={})),
            truncated=sum(
                any(getattr(own, "truncated", False) for own in answer) for answer in every_answer
            ),
            prompts=prompts,
        )
