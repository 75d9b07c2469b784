"""Built-in checks of a response against the row's label."""

import json
from collections.abc import Sequence

from quartet.v1 import reward_pb2
from quartet_reward.scorer import Failure, Score, Scorer


class Exact:
    """1 if the response is the label, or one of a list of labels, apart from outer white space."""

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return [self._score(sample) for sample in samples]

    def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        label = json.loads(sample.label_json or "null")
        answers = label if isinstance(label, list) else [label]
        if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
            return Failure("the label must be text, a number or a list of those")
        texts = {
            answer.strip() if isinstance(answer, str) else json.dumps(answer) for answer in answers
        }
        return Score(float(sample.response.strip() in texts))


RULES: dict[str, Scorer] = {"exact": Exact()}
