"""A frozen model, the reference or the teacher, on one or more reward services."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

from quartet.batch import Batch, Floats, Ints
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ReferenceServiceStub
from quartet_coordinator.clients.balancer import Balancer
from quartet_coordinator.clients.specs import model_spec
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Config
from quartet_coordinator.types import Group

_CALLS_PER_REPLICA = 64


class ReferenceClient:
    def __init__(self, peers: Sequence[Peer], model: str, config: Config) -> None:
        self._balancer = Balancer([(peer, ReferenceServiceStub(peer.channel)) for peer in peers])
        self.replicas = len(peers)
        self._model, self._config = model, config
        self._calls = asyncio.Semaphore(_CALLS_PER_REPLICA * len(peers))
        self._ids: dict[Peer, str] = {}

    async def load(self) -> None:
        await together(self._load(peer) for peer, _ in self._balancer.replicas)

    async def _load(self, peer: Peer) -> None:
        stub = ReferenceServiceStub(peer.channel)
        request = pb.LoadReferenceRequest(model=await model_spec(peer, self._model, self._config))
        with peer.errors(users_input=True):
            response = await stub.LoadReference(request, metadata=peer.metadata)
        self._ids[peer] = response.reference_id

    async def logprobs(self, groups: Sequence[Group]) -> list[Floats]:
        batch = Batch.of(
            [(g.attempt.prompt.token_ids, t.token_ids) for g in groups for t in g.trajectories]
        )
        parts = await self._call(batch, temperature=self._config.rollout.temperature)
        logprobs = np.frombuffer(b"".join(part.data for part in parts), "<f4")
        return np.split(logprobs, batch.target_offsets[1:-1])

    async def sums(self, batch: Batch) -> np.ndarray:
        """Each sequence's log-probability."""
        parts = await self._call(batch, temperature=1)
        logprobs = np.frombuffer(b"".join(part.data for part in parts), "<f4")
        return np.add.reduceat(logprobs, batch.target_offsets[:-1], dtype=np.float64)

    async def likeliest(self, batch: Batch, count: int, among: int) -> tuple[Ints, Floats]:
        """[targets x count] each."""
        parts = await self._call(batch, temperature=1, top_k=count, vocab_size=among)
        ids, logprobs = b"".join(p.ids for p in parts), b"".join(p.data for p in parts)
        return np.frombuffer(ids, "<i4"), np.frombuffer(logprobs, "<f4")

    async def _call(self, batch: Batch, **settings: Any) -> list[pb.LogProbsResponse]:
        async with self._calls:
            with self._balancer.lend(len(batch.token_ids)) as (peer, stub), peer.errors():
                spec = pb.LogProbsSpec(reference_id=self._ids[peer], **settings)
                requests = batch_requests(pb.LogProbsRequest, spec, [batch])
                return [part async for part in stub.LogProbs(requests, metadata=peer.metadata)]
