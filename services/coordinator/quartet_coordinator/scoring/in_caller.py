"""A reward function that stays in the process that called `quartet.train`."""

from collections.abc import Sequence

from quartet.caller.link import caller_of
from quartet.rewards.function import Description
from quartet.rewards.inputs import groups_of, packed
from quartet.v1 import reward_pb2 as pb


def description_of(reference: str) -> Description:
    description: Description = caller_of(reference).call("describe", reference=reference)
    return description


class CallerBackend:
    def __init__(self, reference: str, timeout: float) -> None:
        self._reference, self._timeout = reference, timeout
        self.description = description_of(reference)

    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        reference, description = self._reference, self.description
        parts = groups_of(samples) if description["batched"] else [[s] for s in samples]
        calls = [packed(part, description["inputs"]) for part in parts]
        outcomes = await caller_of(reference).ask(
            "score", reference=reference, calls=calls, timeout=self._timeout
        )
        return [pb.ScoreResult(id=s.id, **o) for s, o in zip(samples, outcomes, strict=True)]
