"""The handlers of the scoring, scorer-registry and reference services."""

import hashlib
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from google.protobuf.message import Message

from quartet.batch import byte_chunks
from quartet.errors import InputError, NotLoadedError
from quartet.functions import Registry
from quartet.rpc.streams import check_temperature, read_batch
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2 as pb
from quartet.v1 import reward_pb2_grpc as stubs
from quartet_reward.function import FunctionScorer
from quartet_reward.rules import RULES
from quartet_reward.scorer import Scorer, to_result

# The modules that need torch are imported on first use: rules and functions run without it.
if TYPE_CHECKING:
    from quartet_reward.reference import Reference

T = TypeVar("T")


class _Shelf(Generic[T]):
    """Things loaded once, and found by a hash of the request that loaded them."""

    def __init__(self) -> None:
        self._items: dict[str, T] = {}

    def load(self, request: Message, loader: Callable[[], T]) -> str:
        key = hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()[:16]
        if key not in self._items:
            self._items[key] = loader()
        return key

    def __getitem__(self, key: str) -> T:
        if key not in self._items:
            raise NotLoadedError(f"nothing is loaded as {key!r:.40}; was the service restarted?")
        return self._items[key]


class RewardService(
    stubs.ScoringServiceServicer,
    stubs.ScorerRegistryServiceServicer,
    stubs.ReferenceServiceServicer,
):
    def __init__(self, functions: Registry) -> None:
        self._functions = functions
        self._worker = Worker()
        self._scorers: _Shelf[Scorer] = _Shelf()
        self._references: _Shelf[Reference] = _Shelf()

    def _make_scorer(self, request: pb.LoadScorerRequest) -> Scorer:
        if request.HasField("model"):
            from quartet_reward.classifier import ModelScorer

            return ModelScorer(request.model, self._worker)
        if request.HasField("function"):
            return FunctionScorer(self._functions[request.function])
        if request.rule not in RULES:
            raise InputError(f"there is no rule {request.rule!r}; choose from {', '.join(RULES)}")
        return RULES[request.rule]()

    async def LoadScorer(
        self, request: pb.LoadScorerRequest, context: object
    ) -> pb.LoadScorerResponse:
        key = await self._worker.run(
            self._scorers.load, request, lambda: self._make_scorer(request)
        )
        return pb.LoadScorerResponse(scorer_id=key)

    async def Score(self, request: pb.ScoreRequest, context: object) -> pb.ScoreResponse:
        outcomes = await self._scorers[request.scorer_id].score(request.samples)
        ids = [sample.id for sample in request.samples]
        return pb.ScoreResponse(results=map(to_result, ids, outcomes))

    async def LoadReference(
        self, request: pb.LoadReferenceRequest, context: object
    ) -> pb.LoadReferenceResponse:
        def load() -> "Reference":
            from quartet_reward.reference import Reference

            return Reference(request.model)

        key = await self._worker.run(self._references.load, request, load)
        return pb.LoadReferenceResponse(reference_id=key)

    async def LogProbs(
        self, request_iterator: AsyncIterator[pb.LogProbsRequest], context: object
    ) -> AsyncIterator[pb.LogProbsResponse]:
        spec, batch = await read_batch(request_iterator)
        reference = self._references[spec.reference_id]
        check_temperature(spec.temperature)
        for data in byte_chunks(
            await self._worker.run(reference.logprobs, batch, spec.temperature)
        ):
            yield pb.LogProbsResponse(data=data)
