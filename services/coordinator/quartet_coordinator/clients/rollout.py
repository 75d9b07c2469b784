"""The rollout replicas of a run."""

from collections.abc import Callable, Sequence

import numpy as np

from quartet.rpc.peer import Peer
from quartet.v1 import rollout_pb2 as pb
from quartet.v1 import types_pb2
from quartet.v1.rollout_pb2_grpc import RolloutServiceStub
from quartet_coordinator.clients.specs import model_spec
from quartet_coordinator.config.schema import Config
from quartet_coordinator.types import Attempt, Group, Trajectory


class RolloutClient:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.loaded = pb.RolloutServiceLoadResponse()
        self._stub = RolloutServiceStub(peer.channel)

    async def load(self, config: Config, max_length: int, gpu_memory_fraction: float) -> None:
        engine = config.rollout.engine.replace("auto", "unspecified")
        request = pb.RolloutServiceLoadRequest(
            model=await model_spec(self.peer, config.model.name, config),
            engine=pb.Engine.Value(f"ENGINE_{engine.upper()}"),
            max_length=max_length,
            gpu_memory_fraction=gpu_memory_fraction,
            top_k=config.rollout.kept_tokens,
            top_p=config.rollout.top_p,
        )
        with self.peer.errors(users_input=True):
            self.loaded = await self._stub.Load(request, metadata=self.peer.metadata)

    async def generate(
        self,
        attempts: Sequence[Attempt],
        temperature: float,
        stop_token_ids: Sequence[int],
        stop_strings: Sequence[str],
        version: int,
        on_groups: Callable[[list[Group]], None],
    ) -> None:
        """Calls `on_groups` as soon as groups end, with all that ended at once."""
        request = pb.GenerateRequest(
            groups=[
                pb.GroupRequest(
                    prompt_ids=attempt.prompt.token_ids.tobytes(),
                    seeds=attempt.seeds,
                    max_new_tokens=attempt.prompt.max_new_tokens,
                )
                for attempt in attempts
            ],
            temperature=temperature,
            stop_token_ids=stop_token_ids,
            stop_strings=stop_strings,
            policy_version=version,
        )
        arrived: list[dict[int, Trajectory]] = [{} for _ in attempts]
        with self.peer.errors():
            async for response in self._stub.Generate(request, metadata=self.peer.metadata):
                ended = []
                for completion in response.completions:
                    attempt, group = attempts[completion.group], arrived[completion.group]
                    group[completion.index] = Trajectory(
                        token_ids=np.frombuffer(completion.token_ids, "<i4"),
                        logprobs=np.frombuffer(completion.logprobs, "<f4"),
                        versions=[
                            (span.start, span.policy_version) for span in completion.versions
                        ],
                        stopped=completion.finish_reason == pb.FINISH_REASON_STOP,
                        text=completion.text,
                        kept_counts=np.frombuffer(completion.kept_counts, "<i4"),
                        kept_ids=np.frombuffer(completion.kept_ids, "<i4"),
                    )
                    if len(group) == len(attempt.seeds):
                        ended.append(Group(attempt, [group[i] for i in range(len(group))]))
                if ended:
                    on_groups(ended)

    async def join_route(self, route: types_pb2.Route, index: int) -> None:
        request = pb.JoinRouteRequest(route=route, index=index)
        with self.peer.errors():
            await self._stub.JoinRoute(request, metadata=self.peer.metadata)

    async def receive_weights(self, version: int) -> None:
        request = pb.ReceiveWeightsRequest(policy_version=version)
        with self.peer.errors():
            await self._stub.ReceiveWeights(request, metadata=self.peer.metadata)
