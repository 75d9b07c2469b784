"""A frozen model: the reference or the teacher on reward services, or a trainer's base."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

from quartet.batch import Batch, Floats, Ints
from quartet.client.pool import Pool
from quartet.client.trainer import TrainerClient
from quartet.client.types import Tokens, joined
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ReferenceServiceStub
from quartet_coordinator.cluster.requests import model_spec
from quartet_coordinator.settings.schema import Config

_CALLS_PER_REPLICA = 64
# A service, and the id that the model has there.
Held = tuple[Peer, str]


async def load_reference(model: str, config: Config, peer: Peer) -> Held:
    stub = ReferenceServiceStub(peer.channel)
    request = pb.LoadReferenceRequest(model=await model_spec(peer, model, config))
    # The reference is where the policy starts from, rounding included.
    request.model.four_bit = config.model.four_bit and model == config.model.name
    request.model.sees = config.data.has_images
    request.model.special_tokens.extend(config.model.special_tokens)
    with peer.errors(users_input=True):
        return peer, (await stub.LoadReference(request, metadata=peer.metadata)).reference_id


def _sums(logprobs: Floats, batch: Batch) -> np.ndarray:
    return np.add.reduceat(logprobs, batch.target_offsets[:-1], dtype=np.float64)


class ReferenceClient:
    def __init__(self, pool: Pool[Held], temperature: float) -> None:
        self.pool, self._temperature = pool, temperature
        self._calls = asyncio.Semaphore(_CALLS_PER_REPLICA * pool.size)

    @property
    def replicas(self) -> int:
        return self.pool.size

    async def logprobs(self, sequences: Sequence[Tokens]) -> list[Floats]:
        batch = joined(sequences)
        parts = await self._call(batch, temperature=self._temperature)
        logprobs = np.frombuffer(b"".join(part.data for part in parts), "<f4")
        return np.split(logprobs, batch.target_offsets[1:-1])

    async def sums(self, batch: Batch) -> np.ndarray:
        """Each sequence's log-probability."""
        parts = await self._call(batch, temperature=1)
        return _sums(np.frombuffer(b"".join(part.data for part in parts), "<f4"), batch)

    async def likeliest(self, batch: Batch, count: int, among: int) -> tuple[Ints, Floats]:
        """[targets x count] each."""
        parts = await self._call(batch, temperature=1, top_k=count, vocab_size=among)
        ids, logprobs = b"".join(p.ids for p in parts), b"".join(p.data for p in parts)
        return np.frombuffer(ids, "<i4"), np.frombuffer(logprobs, "<f4")

    async def _call(self, batch: Batch, **settings: Any) -> list[pb.LogProbsResponse]:
        async def call(held: Held) -> list[pb.LogProbsResponse]:
            peer, spec = held[0], pb.LogProbsSpec(reference_id=held[1], **settings)
            requests = batch_requests(pb.LogProbsRequest, spec, [batch])
            with peer.errors():
                parts = ReferenceServiceStub(peer.channel).LogProbs(
                    requests, metadata=peer.metadata
                )
                return [part async for part in parts]

        async with self._calls:
            return await self.pool.call(len(batch.token_ids), call)


class BaseReference:
    """The trainer's model with its adapter off."""

    replicas = 1

    def __init__(self, trainer: TrainerClient) -> None:
        self._trainer = trainer

    async def sums(self, batch: Batch) -> np.ndarray:
        return _sums(await self._trainer.forward([batch], 1, without_adapter=True), batch)
