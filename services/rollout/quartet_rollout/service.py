"""RolloutService's handlers."""

import asyncio
import contextlib
import gc
import itertools
import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from quartet.batch import Ints
from quartet.errors import InputError, LimitError, QuartetError, StateError
from quartet.images import image_token_of
from quartet.pretrained import admit_code, context_length, load_config, load_tokenizer
from quartet.sampling import MAX_STOP_STRINGS, MAX_TOP_K
from quartet.telemetry.activity import activity
from quartet.telemetry.spans import note
from quartet.v1 import rollout_pb2 as pb
from quartet.v1 import rollout_pb2_grpc
from quartet.vocabulary import Vocabulary
from quartet.weights.route import check_route
from quartet_rollout.choice import start_engine
from quartet_rollout.engine import Group, Response, Sampling, Truncation
from quartet_rollout.replica import Replica
from quartet_rollout.torch_engine.graphs import capture_lock

# vLLM would quietly raise a lower temperature to this, and then disagree with the trainer.
_MIN_TEMPERATURE = 0.01
_MAX_SAMPLES = 1 << 20
_MESSAGE_BYTES = 16 << 20


def _truncation(
    request: pb.RolloutServiceLoadRequest | pb.GenerateRequest, default: Truncation | None = None
) -> Truncation | None:
    """Checks the request's top-k and top-p, and takes those that it leaves unset from `default`."""
    top_k, top_p = request.top_k, request.top_p
    if default and isinstance(request, pb.GenerateRequest):
        if not request.HasField("top_k"):
            top_k = default.top_k
        if top_k and not request.HasField("top_p"):
            top_p = default.top_p
    if top_k > MAX_TOP_K or not 0 <= top_p <= 1:
        raise InputError(f"top_k is at most {MAX_TOP_K}, and top_p between 0 and 1")
    if 0 < top_p < 1 and not top_k:
        raise InputError("top_p needs top_k")
    return Truncation(top_k, top_p or 1.0) if top_k else None


@dataclass(frozen=True)
class _LoadedModel:
    replica: Replica
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    max_length: int
    image_token: int | None
    truncation: Truncation | None

    def group(self, request: pb.GroupRequest) -> Group:
        if not request.prompt_ids or len(request.prompt_ids) % 4:
            raise InputError("a prompt must be one or more int32 token ids")
        prompt = np.frombuffer(request.prompt_ids, "<i4")
        if prompt.min() < 0 or prompt.max() >= self.vocab_size:
            raise InputError(f"a prompt has a token outside the vocabulary of {self.vocab_size}")
        if not request.seeds or max(request.seeds) >= 1 << 63:
            raise InputError("a group needs one or more seeds, each below 2^63")
        if not 0 < request.max_new_tokens <= self.max_length - len(prompt):
            raise InputError(
                f"a prompt of {len(prompt)} tokens and max_new_tokens of {request.max_new_tokens} "
                f"must leave room for a response within {self.max_length} tokens"
            )
        if request.continues > len(prompt):
            raise InputError("a prompt cannot continue more tokens than it has")
        continues = request.continues if request.HasField("continues") else None
        if len(request.marked_ids) % 4 or bool(request.images) != (self.image_token in prompt):
            raise InputError("images need a multimodal model, and a prompt with their tokens")
        marked = np.frombuffer(request.marked_ids, "<i4").tolist()
        seeds, max_tokens = list(request.seeds), request.max_new_tokens
        return Group(prompt, seeds, max_tokens, continues, request.images, marked)

    def text(self, prompt: Ints, response: Ints) -> str:
        # Decoded alone, a SentencePiece response would lose its leading space.
        context = prompt[-4:].tolist()
        before, after = self._decode(context), self._decode(context + response.tolist())
        return after[len(before) :] if after.startswith(before) else self._decode(response.tolist())

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def sampling(self, request: pb.GenerateRequest) -> Sampling:
        if not (request.temperature == 0 or _MIN_TEMPERATURE <= request.temperature < math.inf):
            raise InputError(f"the temperature must be 0, or at least {_MIN_TEMPERATURE}")
        strings = list(request.stop_strings)
        if not all(strings) or len(strings) > MAX_STOP_STRINGS:
            raise InputError(f"give at most {MAX_STOP_STRINGS} stop strings, none of them empty")
        # A token is at least a byte, and the first decoded may lose a space.
        tail = max((len(string.encode()) + 1 for string in strings), default=0)

        def completes(ids: Sequence[int]) -> bool:
            text = self._decode(list(ids[-tail:])) if strings else ""
            return any(string in text for string in strings)

        # A sampled image token ends the response: as an input, it would stand for a missing image.
        stops = frozenset(
            token for token in (*request.stop_token_ids, self.image_token) if token is not None
        )
        truncation = _truncation(request, self.truncation)
        return Sampling(request.temperature, stops, strings, completes, truncation)

    def completion(self, response: Response, group: Group, sampling: Sampling) -> pb.Completion:
        ids = response.token_ids
        if not np.isfinite(response.logprobs).all():
            raise QuartetError("the policy's logits are not finite")
        by_token = int(ids[-1]) in sampling.stop_token_ids
        stopped = by_token or sampling.completes_stop_string(ids.tolist())
        return pb.Completion(
            group=response.group,
            index=response.index,
            token_ids=ids.tobytes(),
            logprobs=response.logprobs.tobytes(),
            versions=[pb.VersionSpan(start=at, policy_version=v) for at, v in response.versions],
            finish_reason=pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH,
            text=self.text(group.prompt, ids[: -1 if by_token else None]),
            kept_counts=np.fromiter(map(len, response.kept), "<i4").tobytes(),
            kept_ids=np.fromiter(itertools.chain(*response.kept), "<i4").tobytes(),
            prefilled_tokens=response.prefilled,
        )


class RolloutService(rollout_pb2_grpc.RolloutServiceServicer):
    def __init__(self) -> None:
        self._models: dict[str, _LoadedModel] = {}  # The policy's key is "".
        self._loading = asyncio.Lock()

    @property
    def _loaded(self) -> _LoadedModel:
        if not self._models:
            raise StateError("no model is loaded")
        return self._models[""]

    def shut_down(self) -> None:
        while self._models:
            # An engine may still be in the last step of a call that was cancelled.
            with capture_lock:
                self._models.popitem()[1].replica.engine.close()
                gc.collect()
                torch.cuda.empty_cache()

    async def unload(self) -> None:
        async with self._loading:
            self.shut_down()

    async def Load(
        self, request: pb.RolloutServiceLoadRequest, context: object
    ) -> pb.RolloutServiceLoadResponse:
        # An engine cannot be stopped while it starts. It finishes, and is unloaded with the lease.
        return await asyncio.shield(self._load(request))

    async def _load(self, request: pb.RolloutServiceLoadRequest) -> pb.RolloutServiceLoadResponse:
        async with self._loading:
            # This is not in a thread, since it decides for the context that it is called in.
            admit_code(request.model.name, request.model.trust_remote_code)
            config = await asyncio.to_thread(load_config, request.model.name)
            if not 2 <= request.max_length <= (context_length(config) or math.inf):
                raise InputError(f"max_length of {request.max_length} does not fit the model")
            if not 0 < request.gpu_memory_fraction <= 1:
                raise InputError("gpu_memory_fraction must be above 0 and at most 1")
            truncation = _truncation(request)
            source = request.model.name, request.model.special_tokens
            tokenizer = await asyncio.to_thread(load_tokenizer, *source)
            vocab_size = (await asyncio.to_thread(Vocabulary.of, *source)).size
            if not request.frozen:
                self.shut_down()
            elif not self._models or request.frozen in self._models:
                raise StateError("a frozen model is loaded once, after the policy")
            engine, response = await start_engine(request, config)
            token = image_token_of(config) if request.model.sees else None
            self._models[request.frozen] = _LoadedModel(
                Replica(engine), tokenizer, vocab_size, request.max_length, token, truncation
            )
            return response

    async def Generate(
        self, request: pb.GenerateRequest, context: object
    ) -> AsyncIterator[pb.GenerateResponse]:
        loaded, version = self._loaded, request.policy_version
        if request.frozen:
            if request.frozen not in self._models:
                raise InputError(f"no frozen model is loaded as {request.frozen!r:.80}")
            loaded, version = self._models[request.frozen], 0
        sampling = loaded.sampling(request)
        if (samples := sum(len(group.seeds) for group in request.groups)) > _MAX_SAMPLES:
            raise LimitError(f"a call may draw {_MAX_SAMPLES} samples, not {samples}")
        groups = [loaded.group(group) for group in request.groups]
        prompt_tokens, tokens = sum(len(group.prompt) for group in groups), 0
        note(samples=samples, prompt_tokens=prompt_tokens, policy_version=version)
        stream = loaded.replica.generate(groups, sampling, version)
        async with contextlib.aclosing(stream):
            async for responses in stream:
                message, size = pb.GenerateResponse(), 0
                for response in responses:
                    if size > _MESSAGE_BYTES:
                        yield message
                        message, size = pb.GenerateResponse(), 0
                    completion = loaded.completion(response, groups[response.group], sampling)
                    message.completions.append(completion)
                    size += completion.ByteSize()
                    tokens += len(response.token_ids)
                    activity.count(tokens=len(response.token_ids))
                note(tokens=tokens)
                yield message

    async def JoinRoute(
        self, request: pb.JoinRouteRequest, context: object
    ) -> pb.JoinRouteResponse:
        for worker in request.workers:
            check_route(worker.route, worker.index)
        await asyncio.shield(self._loaded.replica.join_route(request.workers))
        return pb.JoinRouteResponse()

    async def ReceiveWeights(
        self, request: pb.ReceiveWeightsRequest, context: object
    ) -> pb.ReceiveWeightsResponse:
        # An engine whose update was cancelled halfway could not take the next update.
        await asyncio.shield(self._loaded.replica.receive_weights(request.policy_version))
        activity.hold_version(request.policy_version)
        return pb.ReceiveWeightsResponse()

    async def Sleep(
        self, request: pb.RolloutServiceSleepRequest, context: object
    ) -> pb.RolloutServiceSleepResponse:
        for loaded in [self._loaded, *list(self._models.values())[1:]]:
            await asyncio.shield(loaded.replica.sleep())
        return pb.RolloutServiceSleepResponse()
