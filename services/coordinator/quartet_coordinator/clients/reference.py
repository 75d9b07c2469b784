"""A frozen model, the reference or the teacher, on one or more reward services."""

from collections.abc import Sequence

import numpy as np

from quartet.batch import Batch, Floats
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ReferenceServiceStub
from quartet_coordinator.clients.balancer import Balancer
from quartet_coordinator.clients.specs import model_spec
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Config
from quartet_coordinator.types import Group


class ReferenceClient:
    def __init__(self, peers: Sequence[Peer], model: str, config: Config) -> None:
        self._balancer = Balancer([(peer, ReferenceServiceStub(peer.channel)) for peer in peers])
        self._model = model_spec(model, config)
        self._spec = pb.LogProbsSpec(temperature=config.rollout.temperature)

    async def load(self) -> None:
        await together(self._load(peer) for peer, _ in self._balancer.replicas)

    async def _load(self, peer: Peer) -> None:
        stub = ReferenceServiceStub(peer.channel)
        request = pb.LoadReferenceRequest(model=self._model)
        with peer.errors(users_input=True):
            response = await stub.LoadReference(request, metadata=peer.metadata)
        self._spec.reference_id = response.reference_id

    async def logprobs(self, groups: Sequence[Group]) -> list[Floats]:
        batch = Batch.of(
            [(g.attempt.prompt.token_ids, t.token_ids) for g in groups for t in g.trajectories]
        )
        requests = batch_requests(pb.LogProbsRequest, self._spec, [batch])
        with self._balancer.lend(len(batch.token_ids)) as (peer, stub), peer.errors():
            parts = [part.data async for part in stub.LogProbs(requests, metadata=peer.metadata)]
        return np.split(np.frombuffer(b"".join(parts), "<f4"), batch.target_offsets[1:-1])
