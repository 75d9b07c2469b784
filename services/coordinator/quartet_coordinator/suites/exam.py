"""A suite with its questions: put to the policy, graded, and summed up."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace

from pydantic import ValidationError

from quartet.errors import InputError, QuartetError
from quartet_coordinator.agents.cast import LocalModel
from quartet_coordinator.clients.rollout import Sampling
from quartet_coordinator.config.data import Source
from quartet_coordinator.config.schema import Config
from quartet_coordinator.config.watching import Suite
from quartet_coordinator.data.rows import BadRow, Row, read_rows
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.results import Answered, Marks, Result, identities, with_passes
from quartet_coordinator.suites import SUITES
from quartet_coordinator.suites.base import Answer, Graders, Question, Response
from quartet_coordinator.suites.reading import answer_of, answers_to, naming, turns_of
from quartet_coordinator.terminal import report
from quartet_coordinator.types import Attempt, Prompt

# For the separators around a later turn, and an answer that has more tokens when read again.
_SPARE_TOKENS = 256


class Exam:
    def __init__(self, suite: Suite, config: Config, source: Source | None = None) -> None:
        self.suite, self._config, self.benchmark = suite, config, SUITES[suite.suite]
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
            self._source = source = source or Source.model_validate({**shown, **suite.fields})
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
                self.questions.append(replace(question, against=against))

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
            needed = asked + turns * self.suite.max_new_tokens + (turns - 1) * _SPARE_TOKENS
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

    async def put_to(self, policy: LocalModel, version: int) -> list[list[Answer]]:
        """With the same seeds each time. An answer that has no room in the context is empty."""
        suite, encoder, rollout = self.suite, policy.encoder, self._config.rollout
        temperature = float(suite.samples > 1) if suite.temperature == "auto" else suite.temperature
        sampling = Sampling(temperature, tuple(encoder.stop_texts), tuple(rollout.stop), version)
        answers: list[list[list[str]]] = [
            [[] for _ in range(suite.samples)] for _ in self.questions
        ]
        for turn in range(max(len(question.turns) for question in self.questions)):
            attempts: list[Attempt] = []
            waiting: list[list[str]] = []
            for row, question, samples in zip(self._rows, self.questions, answers, strict=True):
                own = seeds(suite.samples, self._config.run.seed, question.line, turn)
                # First turns share their prompt.
                parts = [[sample] for sample in samples] if turn else [samples]
                for place, part in enumerate(parts if turn < len(question.turns) else []):
                    prompt = self._prompt(policy, row, question, part[0])
                    left = policy.max_length - len(prompt.token_ids)
                    if (room := min(suite.max_new_tokens, left)) < 1:
                        part[0].append("")
                        continue
                    prompt = replace(prompt, max_new_tokens=room)
                    attempts.append(Attempt(len(attempts), prompt, own[place : place + len(part)]))
                    waiting += part
            found = await policy.samplers.answer(attempts, sampling)
            shown = [encoder.decode(own.prompt.token_ids.tolist()) for own in attempts]
            prompts = (text for text, own in zip(shown, attempts, strict=True) for _ in own.seeds)
            for sample, trajectory, text in zip(waiting, found, prompts, strict=True):
                sample.append(response := Response(trajectory.text))
                response.rendered_prompt = text
                response.ending = encoder.stop_texts.get(int(trajectory.token_ids[-1]), "")
        return [list(samples) for samples in answers]

    def _prompt(self, policy: LocalModel, row: Row, question: Question, said: Answer) -> Prompt:
        if not said:
            return policy.encoder.of_row(row).prompt(question.turns[0], 0, "")
        messages = policy.encoder.conversation(question.turns[0])
        for response, asked in zip(said, question.turns[1:], strict=False):
            messages += [{"role": "assistant", "content": response}]
            messages += [{"role": "user", "content": str(asked)}]
        return Prompt.of_ids(policy.template.opening(messages), 0)

    async def grade(self, answers: Sequence[Sequence[Answer]], graders: Graders) -> Result:
        pairs = list(zip(self.questions, answers, strict=True))
        found = await self.benchmark.grade(graders, [(q, own) for q, many in pairs for own in many])
        failures = [own for own in found if isinstance(own, Exception)]
        if 2 * len(failures) > len(found):
            raise QuartetError(
                f"{self.suite.title}: {len(failures)} of {len(found)} answers could not be graded. "
                f"The first: {failures[0]}"
            )
        remaining, main = iter(found), self.benchmark.main
        marks = [
            [own for own in itertools.islice(remaining, len(many)) if isinstance(own, Marks)]
            for many in answers
        ]
        ids = identities(json.dumps(question.turns) for question in self.questions)
        extended = marks if self.benchmark.judged else with_passes(marks, main)
        prompts = [
            Answered.of(identity, question.text, many[0], own)
            for identity, (question, many), own, graded in zip(
                ids, pairs, extended, marks, strict=True
            )
            if graded
        ]
        finished = self.benchmark.finish(prompts)
        if main not in finished[0].scores:
            report(f"{self.suite.title} has no {main}: too few of its answers are of like length")
            main = self.benchmark.otherwise
        return Result(
            suite=self.suite.title,
            main=main,
            shares=[main] * self.benchmark.judged,
            ungraded=len(failures),
            prompts=finished,
        )
