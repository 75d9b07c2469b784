"""The config's own `[[rewards]]`, on other data."""

from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.clients.scoring import CALL_SAMPLES, chat_messages
from quartet_coordinator.concurrency import together
from quartet_coordinator.results import Marks, finite
from quartet_coordinator.suites.base import Benchmark, Graders, Items


async def _grade(graders: Graders, items: Items) -> list[Marks | Exception]:
    samples = [
        pb.Sample(
            id=f"{own.line}.{number}",
            prompt=own.text,
            response=answer[0],
            label_json=own.label,
            messages=[] if isinstance(own.turns[0], str) else chat_messages(own.turns[0]),
            rendered_prompt=getattr(answer[0], "rendered_prompt", own.text),
            rendered_response=answer[0] + getattr(answer[0], "ending", ""),
        )
        for number, (own, answer) in enumerate(items)
    ]
    starts = range(0, len(samples), CALL_SAMPLES)
    calls = (graders.scorers.score_samples(samples[at : at + CALL_SAMPLES]) for at in starts)
    return [
        Marks(scores={"reward": own.reward, **finite(own.details)})
        if own
        else RuntimeError("a scorer failed")
        for part in await together(calls)
        for own in part
    ]


REWARD = Benchmark("reward", _grade, lambda row: row.label_json)
