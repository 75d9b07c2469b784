"""Built-in checks of a response against the row's label."""

import asyncio
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.graders import ifeval
from quartet.graders.rouge import rouge
from quartet.reasoning import after_reasoning
from quartet.v1 import reward_pb2
from quartet_reward.function import FunctionScorer
from quartet_reward.scorer import Failure, Score, Scorer, sample_timeout

_MATH_SECONDS = 5


def _without_reasoning(sample: reward_pb2.Sample) -> str:
    return after_reasoning(sample.response, sample.rendered_prompt) or ""


def _answers(sample: reward_pb2.Sample) -> list[str] | Failure:
    label = json.loads(sample.label_json or "null")
    answers = label if isinstance(label, list) else [label]
    if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
        return Failure("the label must be text, a number or a list of those")
    return [answer.strip() if isinstance(answer, str) else json.dumps(answer) for answer in answers]


class Exact:
    """1 if the response is the label, or one of a list of labels, apart from outer white space."""

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return [
            answers if isinstance(answers, Failure) else Score(sample.response.strip() in answers)
            for sample, answers in zip(samples, map(_answers, samples), strict=True)
        ]


class Math:
    """1 if the response's final answer equals the label as mathematics."""

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise InputError("the math rule needs math-verify, from Quartet's `math` extra")
        grader = Path(__file__).with_name("math_grader.py")
        self._grader = FunctionScorer(FunctionFile.read(f"{grader}:math"))

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        answers = _answers(sample)
        if isinstance(answers, Failure):
            return answers
        task = reward_pb2.Sample(
            response=sample.response,
            label_json=json.dumps(answers),
            rendered_prompt=sample.rendered_prompt,
        )
        return await self._grader.score_one(task, min(_MATH_SECONDS, sample_timeout.get()))


class Rouge:
    """ROUGE-L's F1 against the label, or the best of a list, with ROUGE-1 and 2 as details."""

    def __init__(self) -> None:
        if find_spec("rouge_score") is None:
            raise InputError("the rouge rule needs rouge-score, from Quartet's `rouge` extra")

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.to_thread(lambda: list(map(self._score, samples)))

    def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        answers = _answers(sample)
        if isinstance(answers, Failure):
            return answers
        references = [after_reasoning(answer) or answer for answer in answers]
        found = rouge(references, _without_reasoning(sample))
        return Score(found["rougeL"], {n: found[f"rouge{n}"] for n in "12"})


class IfEval:
    """The share of the label's instructions that the response follows strictly."""

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.to_thread(lambda: list(map(self._score, samples)))

    def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        try:
            checks = ifeval.instructions(json.loads(sample.label_json or "null"))
        except ValueError as error:
            return Failure(str(error))
        figures = ifeval.grade(checks, _without_reasoning(sample))
        return Score(figures.pop("instruction_strict"), figures)


RULES: dict[str, Callable[[], Scorer]] = {
    "exact": Exact,
    "math": Math,
    "rouge": Rouge,
    "ifeval": IfEval,
}
