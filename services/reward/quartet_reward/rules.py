"""Built-in checks of a response against the row's label."""

import asyncio
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from quartet.errors import BadRow, InputError
from quartet.functions import FunctionFile
from quartet.graders import ifeval
from quartet.graders.rouge import rouge
from quartet.graders.rules import Rule, accepted_answers
from quartet.reasoning import after_reasoning
from quartet.v1 import reward_pb2
from quartet_reward.function import FunctionScorer
from quartet_reward.scorer import Failure, Score, Scorer, sample_timeout

_MATH_SECONDS = 5


def _without_reasoning(sample: reward_pb2.Sample) -> str:
    return after_reasoning(sample.response, sample.rendered_prompt) or ""


def _answers(sample: reward_pb2.Sample) -> list[str] | Failure:
    try:
        return accepted_answers(json.loads(sample.label_json or "null"))
    except BadRow as error:
        return Failure(str(error))


class Exact:
    """Gives 1 if the response is one of the label's answers, apart from outer white space."""

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return [
            answers if isinstance(answers, Failure) else Score(sample.response.strip() in answers)
            for sample, answers in zip(samples, map(_answers, samples), strict=True)
        ]


class Math:
    """Gives 1 if the response's final answer equals the label as mathematics."""

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise InputError("the math rule needs math-verify, from Quartet's `math` extra")
        grader = Path(__file__).with_name("math_grader.py")
        self._grader = FunctionScorer(FunctionFile.read(f"{grader}:math"))

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        if isinstance(answers := _answers(sample), Failure):
            return answers
        task = reward_pb2.Sample(
            response=sample.response,
            label_json=json.dumps(answers),
            rendered_prompt=sample.rendered_prompt,
        )
        return await self._grader.score_one(task, min(_MATH_SECONDS, sample_timeout.get()))


class Rouge:
    """Gives ROUGE-L's F1 against the label's best answer, with ROUGE-1 and 2 as details."""

    def __init__(self) -> None:
        if find_spec("rouge_score") is None:
            raise InputError("the rouge rule needs rouge-score, from Quartet's `rouge` extra")

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.to_thread(lambda: list(map(self._score, samples)))

    def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        if isinstance(answers := _answers(sample), Failure):
            return answers
        references = [after_reasoning(answer) or answer for answer in answers]
        scores = rouge(references, _without_reasoning(sample))
        return Score(scores["rougeL"], {n: scores[f"rouge{n}"] for n in "12"})


class IfEval:
    """Gives the share of the label's instructions that the response follows strictly."""

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.to_thread(lambda: list(map(self._score, samples)))

    def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        try:
            checks = ifeval.instructions(json.loads(sample.label_json or "null"))
        except ValueError as error:
            return Failure(str(error))
        metrics = ifeval.grade(checks, _without_reasoning(sample))
        return Score(metrics.pop("instruction_strict"), metrics)


# The classes are in the order of the names in `Rule`.
_CLASSES: list[Callable[[], Scorer]] = [Exact, Math, Rouge, IfEval]


def rule_scorer(name: str) -> Scorer:
    scorers = dict(zip(get_args(Rule), _CLASSES, strict=True))
    if name not in scorers:
        raise InputError(f"there is no rule {name!r}; choose from {', '.join(scorers)}")
    return scorers[name]()
