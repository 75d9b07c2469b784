"""One rollout replica."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quartet.client.types import Group, SampleRequest, Trajectory
from quartet.pretrained import load_config
from quartet.rpc.peer import Peer
from quartet.v1 import rollout_pb2 as pb
from quartet.v1.rollout_pb2_grpc import RolloutServiceStub
from quartet_coordinator.cluster.requests import model_spec, policy_spec, unless_auto
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.fit import MemoryPlan
from quartet_coordinator.sizing.model_checks import sync_obstacle
from quartet_coordinator.sizing.workload import colocated_length


@dataclass(frozen=True)
class Sampling:
    temperature: float
    stop_token_ids: Sequence[int]
    stop_strings: Sequence[str]
    version: int = 0
    frozen: str = ""  # the model's name, if it is not the policy


class RolloutClient:
    NO_VERSION = -1

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.loaded = pb.RolloutServiceLoadResponse()
        self.version = self.NO_VERSION  # of the run's weights, that it wholly holds
        self._stub = RolloutServiceStub(peer.channel)

    async def load(self, config: Config, max_length: int, fit: MemoryPlan, gpus: int) -> None:
        rollout, peer = config.rollout, self.peer
        engine = pb.Engine.Value(f"ENGINE_{rollout.engine.replace('auto', 'unspecified').upper()}")
        needs_torch = sync_obstacle(config, load_config(config.model.name))
        request = pb.RolloutServiceLoadRequest(
            model=await policy_spec(peer, config.model.name, config),
            engine=pb.ENGINE_TORCH if needs_torch else engine,
            max_length=max_length,
            gpu_memory_fraction=max(0.01, fit.replica_share - sum(fit.colocated_shares.values())),
            top_k=rollout.kept_tokens,
            top_p=rollout.top_p,
            tensor_parallel=unless_auto(rollout.tensor_parallel)
            or gpus // rollout.pipeline_parallel,
            pipeline_parallel=rollout.pipeline_parallel,
            speculative_tokens=rollout.speculative_tokens * bool(rollout.speculate),
            engine_args_json=json.dumps(rollout.engine_args),
            sleeps=fit.sleeps,
        )
        if rollout.speculate and rollout.speculate != "ngram":
            request.draft.CopyFrom(await model_spec(peer, rollout.speculate, config))
        with peer.errors(users_input=True):
            self.loaded = await self._stub.Load(request, metadata=peer.metadata)
        for guest in config.colocated_models:
            request = pb.RolloutServiceLoadRequest(
                model=await model_spec(peer, guest.model, config),
                engine=engine,
                max_length=colocated_length(guest),
                gpu_memory_fraction=fit.colocated_shares.get(guest.name, 1),
                sleeps=fit.sleeps,
                frozen=guest.name,
            )
            with peer.errors(users_input=True):
                await self._stub.Load(request, metadata=peer.metadata)
        if config.job != "train":
            self.version = 0

    async def generate(
        self,
        attempts: Sequence[SampleRequest],
        sampling: Sampling,
        on_groups: Callable[[list[Group]], None],
    ) -> None:
        """Calls `on_groups` as soon as groups end, with all that ended at once."""
        request = pb.GenerateRequest(
            groups=[
                pb.GroupRequest(
                    prompt_ids=attempt.prompt.token_ids.tobytes(),
                    seeds=attempt.seeds,
                    max_new_tokens=attempt.prompt.max_new_tokens,
                    continues=attempt.continues,
                    images=attempt.prompt.images or b"",
                    marked_ids=np.array(attempt.prompt.marked_ids, "<i4").tobytes(),
                )
                for attempt in attempts
            ],
            temperature=sampling.temperature,
            stop_token_ids=sampling.stop_token_ids,
            stop_strings=sampling.stop_strings,
            policy_version=max(0, sampling.version),
            frozen=sampling.frozen,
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
                        prefilled=completion.prefilled_tokens,
                    )
                    if len(group) == len(attempt.seeds):
                        ended.append(Group(attempt, [group[i] for i in range(len(group))]))
                if ended:
                    on_groups(ended)

    async def join_route(self, workers: Sequence[pb.Membership]) -> None:
        request = pb.JoinRouteRequest(workers=workers)
        with self.peer.errors():
            await self._stub.JoinRoute(request, metadata=self.peer.metadata)

    async def receive_weights(self, version: int) -> None:
        request = pb.ReceiveWeightsRequest(policy_version=version)
        try:
            with self.peer.errors():
                await self._stub.ReceiveWeights(request, metadata=self.peer.metadata)
        except BaseException:
            self.version = self.NO_VERSION
            raise
        self.version = version

    async def sleep(self) -> None:
        with self.peer.errors():
            await self._stub.Sleep(pb.RolloutServiceSleepRequest(), metadata=self.peer.metadata)
