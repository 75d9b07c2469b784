"""Built-in checks of a response against the row's label."""

import asyncio
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from quartet import ifeval
from quartet.errors import InputError
from quartet.rouge import rouge
from quartet.v1 import reward_pb2
from quartet_reward.scorer import Failure, Score, Scorer
from quartet_reward.workers import KillableWorkers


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
    """1 if the response's final answer equals the label as mathematics, by math-verify."""

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise InputError("the math rule needs math-verify, from Quartet's `math` extra")
        self._workers = KillableWorkers("quartet_reward.math_worker")

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        answers = _answers(sample)
        if isinstance(answers, Failure):
            return answers
        return await self._workers.score({"answers": answers, "response": sample.response})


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
        found = rouge(answers, sample.response)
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
        figures = ifeval.grade(checks, sample.response)
        return Score(figures.pop("instruction_strict"), figures)


RULES: dict[str, Callable[[], Scorer]] = {
    "exact": Exact,
    "math": Math,
    "rouge": Rouge,
    "ifeval": IfEval,
}
