"""The client of one rollout replica."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quartet.client.types import Group, SampleRequest, Trajectory
from quartet.rpc.peer import Peer
from quartet.v1 import rollout_pb2 as pb
from quartet.v1.rollout_pb2_grpc import RolloutServiceStub


@dataclass(frozen=True)
class Sampling:
    temperature: float
    stop_token_ids: Sequence[int]
    stop_strings: Sequence[str]
    version: int = 0  # the oldest policy version that may sample
    frozen: str = ""  # the model's name, if it is not the policy
    # These take the place of what the replica was loaded with.
    top_k: int | None = None
    top_p: float | None = None


class RolloutClient:
    NO_VERSION = -1

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.loaded = pb.RolloutServiceLoadResponse()
        self.version = self.NO_VERSION  # the policy version that it holds in full
        self._stub = RolloutServiceStub(peer.channel)

    async def load(
        self, policy: pb.RolloutServiceLoadRequest, *frozen: pb.RolloutServiceLoadRequest
    ) -> None:
        with self.peer.errors(users_input=True):
            self.loaded = await self._stub.Load(policy, metadata=self.peer.metadata)
            for model in frozen:
                await self._stub.Load(model, metadata=self.peer.metadata)

    async def generate(
        self,
        requests: Sequence[SampleRequest],
        sampling: Sampling,
        on_groups: Callable[[list[Group]], None],
    ) -> None:
        """Calls `on_groups` with the groups that have just finished, whenever any have."""
        message = pb.GenerateRequest(
            groups=[
                pb.GroupRequest(
                    prompt_ids=request.prompt.token_ids.tobytes(),
                    seeds=request.seeds,
                    max_new_tokens=request.prompt.max_new_tokens,
                    continues=request.continues,
                    images=request.prompt.images or b"",
                    marked_ids=np.array(request.prompt.marked_ids, "<i4").tobytes(),
                )
                for request in requests
            ],
            temperature=sampling.temperature,
            stop_token_ids=sampling.stop_token_ids,
            stop_strings=sampling.stop_strings,
            policy_version=max(0, sampling.version),
            frozen=sampling.frozen,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
        )
        arrived: list[dict[int, Trajectory]] = [{} for _ in requests]
        with self.peer.errors():
            async for response in self._stub.Generate(message, metadata=self.peer.metadata):
                ended = []
                for completion in response.completions:
                    request, group = requests[completion.group], arrived[completion.group]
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
                        prefilled=completion.prefilled_tokens,
                    )
                    if len(group) == len(request.seeds):
                        ended.append(Group(request, [group[i] for i in range(len(group))]))
                if ended:
                    on_groups(ended)

    async def join_route(self, workers: Sequence[pb.Membership]) -> None:
        message = pb.JoinRouteRequest(workers=workers)
        with self.peer.errors():
            await self._stub.JoinRoute(message, metadata=self.peer.metadata)

    async def receive_weights(self, version: int) -> None:
        message = pb.ReceiveWeightsRequest(policy_version=version)
        try:
            with self.peer.errors():
                await self._stub.ReceiveWeights(message, metadata=self.peer.metadata)
        except BaseException:
            self.version = self.NO_VERSION
            raise
        self.version = version

    async def sleep(self) -> None:
        with self.peer.errors():
            await self._stub.Sleep(pb.RolloutServiceSleepRequest(), metadata=self.peer.metadata)
