"""The client of a frozen model: the reference or the teacher."""

import asyncio
from typing import Any

import numpy as np

from quartet.batch import Batch, Floats, Ints
from quartet.client.pool import Pool
from quartet.client.trainer import TrainerClient
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ReferenceServiceStub

_CALLS_PER_REPLICA = 64
# This is a reward service, and the id that the model has there.
LoadedReference = tuple[Peer, str]


async def load_reference(peer: Peer, request: pb.LoadReferenceRequest) -> LoadedReference:
    stub = ReferenceServiceStub(peer.channel)
    with peer.errors(users_input=True):
        return peer, (await stub.LoadReference(request, metadata=peer.metadata)).reference_id


class ReferenceClient:
    """It calls a frozen model on the reward services."""

    def __init__(self, pool: Pool[LoadedReference]) -> None:
        self.pool = pool
        self._calls = asyncio.Semaphore(_CALLS_PER_REPLICA * pool.size)

    @property
    def replicas(self) -> int:
        return self.pool.size

    async def logprobs(self, batch: Batch, temperature: float) -> Floats:
        parts = await self._call(batch, temperature=temperature)
        return np.frombuffer(b"".join(part.data for part in parts), "<f4")

    async def top_k(self, batch: Batch, k: int, vocab_size: int) -> tuple[Ints, Floats]:
        """Returns the k most likely tokens at each target, and their log-probabilities."""
        parts = await self._call(batch, temperature=1, top_k=k, vocab_size=vocab_size)
        ids, logprobs = b"".join(p.ids for p in parts), b"".join(p.data for p in parts)
        return np.frombuffer(ids, "<i4"), np.frombuffer(logprobs, "<f4")

    async def _call(self, batch: Batch, **settings: Any) -> list[pb.LogProbsResponse]:
        async def call(model: LoadedReference) -> list[pb.LogProbsResponse]:
            peer, spec = model[0], pb.LogProbsSpec(reference_id=model[1], **settings)
            requests = batch_requests(pb.LogProbsRequest, spec, [batch])
            with peer.errors():
                stub = ReferenceServiceStub(peer.channel)
                return [part async for part in stub.LogProbs(requests, metadata=peer.metadata)]

        if not self.pool.is_open:
            await self.pool.open()
        async with self._calls:
            return await self.pool.call(len(batch.token_ids), call)


class BaseReference:
    """Under LoRA, the reference is the trainer's model with its adapter switched off."""

    replicas = 1

    def __init__(self, trainer: TrainerClient) -> None:
        self._trainer = trainer

    async def logprobs(self, batch: Batch, temperature: float) -> Floats:
        return await self._trainer.forward([batch], temperature, without_adapter=True)
