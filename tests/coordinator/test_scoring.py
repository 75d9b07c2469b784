"""The coordinator against a real gRPC scoring service that misbehaves."""

import asyncio

import grpc
import numpy as np
import pytest

from quartet.client.types import Group, Prompt, SampleRequest, Trajectory
from quartet.errors import QuartetError
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ScoringServiceServicer, add_ScoringServiceServicer_to_server
from quartet_coordinator.scoring import scorers as scoring
from quartet_coordinator.settings.rewards import RewardConfig

ONE = np.ones(1, np.int32)


class Lengths(ScoringServiceServicer):
    def __init__(self, mangle, endings=("</s>",)):
        self.endings = endings
        self.mangle = mangle
        self.tokens = set()

    async def Score(self, request, context):
        self.tokens.add(dict(context.invocation_metadata()).get("authorization"))
        assert all(
            sample.rendered_response.removeprefix(sample.response) in self.endings
            for sample in request.samples
        )
        results = [pb.ScoreResult(id=s.id, reward=len(s.response)) for s in request.samples]
        return pb.ScoreResponse(results=self.mangle(results))


async def rewards(mangle):
    server = grpc.aio.server()
    add_ScoringServiceServicer_to_server(Lengths(mangle), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    specs = [RewardConfig(address=address, weight=weight) for weight in (2.0, -0.5)]
    hosts = {spec: scoring.custom_backend(spec) for spec in specs}
    try:
        attempt = SampleRequest(0, Prompt(1, "p", (), "null", "p", ONE, 1), [0, 1, 2])
        trajectories = [
            Trajectory(ONE, ONE, [(0, 0)], True, text, ONE, ONE) for text in ("a", "bb", "cccc")
        ]
        scores = await scoring.Scorers(hosts, {1: "</s>"}).score([Group(attempt, trajectories)])
        return [score.reward for score in scores]
    finally:
        for host in hosts.values():
            await host.close()
        await server.stop(None)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(scoring, "_PAUSES", (0, 0, 0))


@pytest.mark.parametrize("mangle", [lambda results: results[::-1], lambda results: results[:1]])
async def test_results_are_matched_by_id_and_missing_ones_asked_for_again(mangle):
    assert await rewards(mangle) == [1.5, 3, 6]


@pytest.mark.parametrize(
    ("mangle", "message"),
    [
        (lambda results: [], "0 results"),
        (lambda results: results * 2, "2 results"),
        (lambda results: [pb.ScoreResult(id=r.id) for r in results], "no reward"),
        (lambda results: [pb.ScoreResult(id=r.id, reward=np.inf) for r in results], "returned inf"),
        (lambda results: 1 / 0, "failed 3 times.*ZeroDivisionError"),
    ],
)
async def test_what_is_not_one_finite_reward_stops_the_run(mangle, message):
    with pytest.raises(QuartetError, match=message):
        await rewards(mangle)


def test_only_a_sampled_response_follows_reasoning_that_the_template_opened():
    scorers = scoring.Scorers({RewardConfig(rule="math"): None}, {})
    prompt = Prompt(1, "p", (), "null", "p<think>\n", ONE, 1)
    assert scorers.sample("0", prompt, "7", ending="").rendered_prompt == "p<think>\n"
    assert scorers.sample("0", prompt, "Hm.</think>7").rendered_prompt == "p<think>\n"
    assert scorers.sample("0", prompt, "7").rendered_prompt == "p"


async def test_a_run_trains_on_a_custom_service_and_sends_it_only_its_own_token(run):
    server, service = grpc.aio.server(), Lengths(list, ("", "</s>", "<end>"))
    add_ScoringServiceServicer_to_server(service, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    run.environment["THEIRS"] = "their-secret"
    rewards = f"[{{address='{address}'}}, {{address='{address}', name='b', token_env='THEIRS'}}]"
    await asyncio.to_thread(run.train, f"rewards={rewards}")
    await server.stop(None)
    assert service.tokens == {None, "Bearer their-secret"}
    assert [sample["reward"] for sample in run.samples] == [
        2 * len(s["response"]) for s in run.samples
    ]
