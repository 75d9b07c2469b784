"""Stand-ins for the three model services that move real amounts of data, and compute nothing."""

import argparse
import sys
from pathlib import Path

import numpy as np

from quartet.batch import byte_chunks
from quartet.rpc.info import Profile
from quartet.rpc.lease import Leases
from quartet.rpc.process import run_service, service_parser
from quartet.rpc.server import serve
from quartet.v1 import (
    reward_pb2,
    reward_pb2_grpc,
    rollout_pb2,
    rollout_pb2_grpc,
    trainer_pb2,
    trainer_pb2_grpc,
    types_pb2,
)

CHARACTERS_PER_TOKEN = 4


def answers(response):
    async def handler(self, request, context):
        return response

    return handler


class Rollout(rollout_pb2_grpc.RolloutServiceServicer):
    Load = answers(rollout_pb2.RolloutServiceLoadResponse(devices=[{}]))
    JoinRoute = answers(rollout_pb2.JoinRouteResponse())
    ReceiveWeights = answers(rollout_pb2.ReceiveWeightsResponse())

    async def Generate(self, request, context):
        length = max((group.max_new_tokens for group in request.groups), default=0)
        content = {
            "token_ids": np.random.default_rng(0).integers(1, 250, length, np.int32).tobytes(),
            "logprobs": np.full(length, -1, np.float32).tobytes(),
            "text": "x" * (length * CHARACTERS_PER_TOKEN),
            "versions": [{"policy_version": request.policy_version}],
            "finish_reason": rollout_pb2.FINISH_REASON_LENGTH,
        }
        for position, group in enumerate(request.groups):
            completions = [
                {"group": position, "index": i, **content} for i in range(len(group.seeds))
            ]
            yield rollout_pb2.GenerateResponse(completions=completions)


class Reward(
    reward_pb2_grpc.ScoringServiceServicer,
    reward_pb2_grpc.ScorerRegistryServiceServicer,
    reward_pb2_grpc.ReferenceServiceServicer,
):
    LoadScorer = answers(reward_pb2.LoadScorerResponse())
    LoadReference = answers(reward_pb2.LoadReferenceResponse())

    async def Score(self, request, context):
        return reward_pb2.ScoreResponse(
            results=[{"id": s.id, "reward": i} for i, s in enumerate(request.samples)]
        )

    async def LogProbs(self, requests, context):
        masks = [
            c.data async for r in requests for c in r.chunks if c.column == types_pb2.COLUMN_MASK
        ]
        targets = sum(np.count_nonzero(np.frombuffer(mask, bool)) for mask in masks)
        for data in byte_chunks(np.full(targets, -1.1, np.float32)):
            yield reward_pb2.LogProbsResponse(data=data)


class Trainer(trainer_pb2_grpc.TrainerServiceServicer):
    Load = answers(trainer_pb2.TrainerServiceLoadResponse(devices=[{}]))
    OpenRoutes = answers(trainer_pb2.OpenRoutesResponse())
    FinishSave = answers(trainer_pb2.FinishSaveResponse())
    OptimStep = answers(trainer_pb2.OptimStepResponse(applied=True))
    Publish = answers(trainer_pb2.PublishResponse())

    async def ForwardBackward(self, requests, context):
        async for _ in requests:
            pass
        return trainer_pb2.ForwardBackwardResponse()

    async def Save(self, request, context):
        Path(request.path).mkdir(parents=True)
        return trainer_pb2.SaveResponse()

    async def Export(self, request, context):
        Path(request.path).mkdir()
        return trainer_pb2.ExportResponse()


async def nothing():
    pass


async def main(options: argparse.Namespace):
    service = {"rollout": Rollout, "trainer": Trainer, "reward": Reward}[options.role]()
    await serve(options, Profile(options.role, root=Path("/")), service, Leases(nothing))


if __name__ == "__main__":
    run_service(service_parser(sys.argv[1], __doc__).parse_args(sys.argv[2:]), main)
