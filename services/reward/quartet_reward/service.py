"""The handlers of the scoring, scorer-registry and reference services."""

import contextlib
import gc
import sys
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from quartet.batch import byte_chunks
from quartet.errors import InputError, LimitError, NotLoadedError
from quartet.functions import Registry
from quartet.rpc.lease import Leases
from quartet.rpc.settings import LEASE_KEY
from quartet.rpc.streams import check_temperature, read_batch
from quartet.telemetry.activity import activity
from quartet.telemetry.spans import note
from quartet.v1 import reward_pb2 as pb
from quartet.v1 import reward_pb2_grpc as stubs
from quartet_reward.fairness import USUAL_PRIORITY, FairWorker, caller
from quartet_reward.function import FunctionScorer
from quartet_reward.model_cache import NO_LEASE, ModelCache
from quartet_reward.rules import rule_scorer
from quartet_reward.scorer import DEFAULT_TIMEOUT, Scorer, sample_timeout, to_result

# The modules that need torch are imported on first use: rules and functions run without it.
if TYPE_CHECKING:
    from quartet_reward.reference import Reference

_MOST_SAMPLES = 4096
_MOST_WORKERS = 256


def _lease(context: Any) -> str:
    return str(dict(context.invocation_metadata()).get(LEASE_KEY, NO_LEASE))


@contextlib.contextmanager
def _needing_torch() -> Iterator[None]:
    try:
        yield
        from quartet.models.device import select_kernels

        select_kernels()
    except ModuleNotFoundError as error:
        raise InputError(
            f"this service has no {error.name}, so it can hold no model; install the `reward` "
            "extra, or use only rules and functions, with train.kl_coef = 0"
        ) from error


class RewardService(
    stubs.ScoringServiceServicer,
    stubs.ScorerRegistryServiceServicer,
    stubs.ReferenceServiceServicer,
):
    def __init__(self, functions: Registry, max_batch_mib: int) -> None:
        self.leases = Leases(self._unload, exclusive=False)
        self._functions = functions
        self._max_batch_mib = max_batch_mib
        self._worker = FairWorker()
        self._scorers: ModelCache[Scorer] = ModelCache()
        self._references: ModelCache[Reference] = ModelCache()
        self._only_function = ""

    async def _unload(self) -> None:
        def unload() -> None:
            runs = self.leases.runs
            if self._scorers.keep_for(runs) + self._references.keep_for(runs):
                gc.collect()
                if torch := sys.modules.get("torch"):
                    torch.cuda.empty_cache()

        await self._worker.run(unload)

    def _note_caller(self, context: object) -> None:
        if claim := self.leases.runs.get(lease := _lease(context)):
            caller.set((lease, claim.priority or USUAL_PRIORITY))

    def _make_scorer(self, request: pb.LoadScorerRequest) -> Scorer:
        if request.HasField("model"):
            with _needing_torch():
                from quartet_reward.classifier import model_scorer

            return model_scorer(request.model, self._worker)
        if request.HasField("function"):
            if request.workers > _MOST_WORKERS:
                raise InputError(f"a function may have {_MOST_WORKERS} workers, not more")
            file = self._functions[request.function]
            return FunctionScorer(file, self._functions.names_in(file), request.workers)
        return rule_scorer(request.rule)

    async def _load_scorer(self, request: pb.LoadScorerRequest, lease: str) -> str:
        return await self._worker.run(
            self._scorers.load, request, lease, lambda: self._make_scorer(request)
        )

    async def LoadScorer(
        self, request: pb.LoadScorerRequest, context: object
    ) -> pb.LoadScorerResponse:
        scorer = self._scorers[key := await self._load_scorer(request, _lease(context))]
        signature = scorer.signature if isinstance(scorer, FunctionScorer) else None
        return pb.LoadScorerResponse(scorer_id=key, signature=signature)

    async def Sleep(
        self, request: pb.ScorerRegistryServiceSleepRequest, context: object
    ) -> pb.ScorerRegistryServiceSleepResponse:
        def sleep() -> int:
            held = [*self._scorers, *self._references]
            return sum(model.sleep() for model in held if hasattr(model, "sleep"))

        return pb.ScorerRegistryServiceSleepResponse(freed=await self._worker.run(sleep))

    async def _default_scorer(self) -> str:
        """Returns the only function's scorer, for a caller that treats this as a custom service."""
        if len(functions := self._functions.messages) != 1:
            raise NotLoadedError("with no scorer_id, the service must have exactly one --function")
        if not self._only_function:
            request = pb.LoadScorerRequest(function=functions[0])
            self._only_function = await self._load_scorer(request, NO_LEASE)
        return self._only_function

    async def Score(self, request: pb.ScoreRequest, context: object) -> pb.ScoreResponse:
        if (count := len(request.samples)) > _MOST_SAMPLES:
            raise LimitError(f"a call may score {_MOST_SAMPLES} samples, not {count}")
        note(samples=count)
        self._note_caller(context)
        scorer = self._scorers[request.scorer_id or await self._default_scorer()]
        timeout = request.sample_timeout_seconds
        sample_timeout.set(timeout if timeout > 0 else DEFAULT_TIMEOUT)
        outcomes = await scorer.score(request.samples)
        activity.count(scores=count)
        ids = [sample.id for sample in request.samples]
        return pb.ScoreResponse(results=map(to_result, ids, outcomes))

    async def LoadReference(
        self, request: pb.LoadReferenceRequest, context: object
    ) -> pb.LoadReferenceResponse:
        def load() -> "Reference":
            with _needing_torch():
                from quartet_reward.reference import Reference

            return Reference(request.model)

        key = await self._worker.run(self._references.load, request, _lease(context), load)
        return pb.LoadReferenceResponse(reference_id=key)

    async def LogProbs(
        self, request_iterator: AsyncIterator[pb.LogProbsRequest], context: object
    ) -> AsyncIterator[pb.LogProbsResponse]:
        spec, batch = await read_batch(request_iterator, self._max_batch_mib)
        self._note_caller(context)
        reference = self._references[spec.reference_id]
        check_temperature(spec.temperature)
        if spec.top_k:
            arrays = await self._worker.run(reference.top_k, batch, spec.top_k, spec.vocab_size)
            for data, ids in zip(*map(byte_chunks, arrays), strict=True):
                yield pb.LogProbsResponse(data=data, ids=ids)
            return
        logprobs = await self._worker.run(reference.logprobs, batch, spec.temperature)
        for data in byte_chunks(logprobs):
            yield pb.LogProbsResponse(data=data)
