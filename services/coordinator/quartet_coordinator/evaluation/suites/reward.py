"""The config's `[[rewards]]` as a benchmark. They score the last response, as in training."""

from collections.abc import Sequence

from quartet.chat.messages import Conversation
from quartet.chat.samples import sample_of
from quartet.concurrency import together
from quartet.errors import QuartetError
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.data.context import within
from quartet_coordinator.evaluation.suites.base import Answer, Benchmark, Graders, Items, Question
from quartet_coordinator.metrics.results import Scores, finite
from quartet_coordinator.scoring.scorers import CALL_SAMPLES


def _sample(number: int, question: Question, answer: Answer) -> pb.Sample:
    first, *later = question.turns
    before = question.context
    if later or not isinstance(first, str) or before != Conversation():
        before = within(before, first, None).plus(*question.later_messages(answer))
    prompt = str(later[-1]) if later else question.text
    return sample_of(
        before,
        answer[-1],
        id=f"{question.line}.{number}",
        prompt=prompt,
        label_json=question.label,
        row_json=question.row_json,
        token_ids=getattr(answer[-1], "token_ids", ()),
        step=getattr(answer[-1], "version", 0),
        rendered_prompt=getattr(answer[-1], "rendered_prompt", prompt),
        rendered_response=answer[-1] + getattr(answer[-1], "ending", ""),
    )


async def _grade(graders: Graders, items: Items) -> list[Scores | Exception]:
    samples = [_sample(number, *item) for number, item in enumerate(items)]
    keys = [sample.SerializeToString(deterministic=True).hex() for sample in samples]
    results = list(map(graders.saved_scores.get, keys))
    missing = [index for index, scores in enumerate(results) if scores is None]

    async def score_call(part: Sequence[int]) -> None:
        unscored: list[int] = []
        scores = await graders.scorers.score_samples([samples[index] for index in part], unscored)
        for at in unscored:
            results[part[at]] = {}
        for index, score in zip(part, scores, strict=True):
            if score:
                results[index] = {"reward": score.reward, **finite(score.details)}
                graders.saved_scores.put(keys[index], results[index])

    starts = range(0, len(missing), CALL_SAMPLES)
    await together(score_call(missing[start : start + CALL_SAMPLES]) for start in starts)
    if all(scores == {} for scores in results):
        raise QuartetError("no reward applies to any of the responses")
    # A response to which no reward applies has no scores, and so is in no mean.
    return [RuntimeError("a scorer failed") if s is None else Scores(scores=s) for s in results]


REWARD = Benchmark("reward", _grade, lambda row: row.label_json, grades_thinking=True)
