"""The run's scorers, and their weighted sum. A failure is retried, and never becomes a score."""

import asyncio
import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import grpc

from quartet.errors import QuartetError
from quartet.functions import FunctionFile
from quartet.rpc.peer import Peer, ServiceError
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ScorerRegistryServiceStub, ScoringServiceStub
from quartet_coordinator.clients.balancer import Balancer
from quartet_coordinator.clients.specs import model_spec
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Config, Reward
from quartet_coordinator.types import Group, Score

log = logging.getLogger(__name__)

_PAUSES = (0, 0.5, 2)  # seconds before each try
# A call's deadline should measure the scorer, not a queue of the run's own making.
_CALLS_PER_REPLICA = 16


class ScorerClient:
    def __init__(self, reward: Reward, peers: Sequence[Peer]) -> None:
        self.reward = reward
        self._balancer = Balancer([(peer, ScoringServiceStub(peer.channel)) for peer in peers])
        self._calls = asyncio.Semaphore(_CALLS_PER_REPLICA * len(peers))
        self._id = ""

    async def load(self, config: Config) -> None:
        reward = self.reward
        request = pb.LoadScorerRequest(rule=reward.rule or "")
        if reward.model:
            spec = model_spec(reward.model, config)
            request.model.CopyFrom(pb.ModelScorer(model=spec, label=reward.label or ""))
        elif reward.function:
            request.function.CopyFrom(FunctionFile.read(reward.function).message)
        await together(self._load(peer, request) for peer, _ in self._balancer.replicas)

    async def _load(self, peer: Peer, request: pb.LoadScorerRequest) -> None:
        stub = ScorerRegistryServiceStub(peer.channel)
        with peer.errors(users_input=True):
            self._id = (await stub.LoadScorer(request, metadata=peer.metadata)).scorer_id

    async def score(self, samples: Sequence[pb.Sample]) -> list[pb.ScoreResult | None]:
        """None for a sample that is to be dropped."""
        results: dict[str, pb.ScoreResult] = {}
        pending = samples
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            answers = await self._call(pending)
            faults = {sample.id: _fault(answers.get(sample.id, [])) for sample in pending}
            results |= {key: answers[key][0] for key, fault in faults.items() if not fault}
            pending = [sample for sample in pending if faults[sample.id]]
            if not pending:
                return [results[sample.id] for sample in samples]
            log.warning("the reward %s failed: %s", self.reward.title, faults[pending[0].id])
        if self.reward.drops:
            return [results.get(sample.id) for sample in samples]
        raise QuartetError(
            f"the reward {self.reward.title} failed {len(_PAUSES)} times on the prompt of line "
            f"{pending[0].id.partition('.')[0]}: {faults[pending[0].id]}\n"
            f"The response was {pending[0].response!r:.200}"
        )

    async def _call(self, samples: Sequence[pb.Sample]) -> dict[str, list[pb.ScoreResult]]:
        request = pb.ScoreRequest(samples=samples, scorer_id=self._id)
        try:
            async with self._calls:
                with self._balancer.lend(len(samples)) as (peer, stub), peer.errors():
                    response = await stub.Score(
                        request, metadata=peer.metadata, timeout=min(self.reward.timeout, 1e8)
                    )
        except ServiceError as error:
            late = error.code is grpc.StatusCode.DEADLINE_EXCEEDED
            if not late and error.code is not grpc.StatusCode.INTERNAL:
                raise
            fault = (
                f"no answer within its timeout of {self.reward.timeout:g} s" if late else str(error)
            )
            return {sample.id: [pb.ScoreResult(error=fault)] for sample in samples}
        answers: dict[str, list[pb.ScoreResult]] = {}
        for result in response.results:
            answers.setdefault(result.id, []).append(result)
        return answers


def _fault(answers: Sequence[pb.ScoreResult]) -> str:
    if len(answers) != 1:
        return f"it gave {len(answers)} results for one sample"
    if not answers[0].HasField("reward"):
        return answers[0].error or "it gave no reward"
    return "" if math.isfinite(answers[0].reward) else f"it returned {answers[0].reward}"


class Scorers:
    def __init__(
        self, hosts: Mapping[Reward, Sequence[Peer]], stop_texts: Mapping[int, str]
    ) -> None:
        self._scorers = [ScorerClient(reward, peers) for reward, peers in hosts.items()]
        self._renders = any(reward.address for reward in hosts)
        self._stop_texts = stop_texts

    async def load(self, config: Config, *, models: bool) -> None:
        """Load the scorers that are models, or those that are not."""
        for scorer in self._scorers:
            if bool(scorer.reward.model) == models and not scorer.reward.address:
                await scorer.load(config)

    async def score(self, groups: Sequence[Group]) -> list[Score | None]:
        """None for an episode that is dropped."""
        if not self._scorers:
            return [Score(0.0, {}) for group in groups for _ in group.trajectories]
        samples = [sample for group in groups for sample in self._samples(group)]
        columns = await together(scorer.score(samples) for scorer in self._scorers)
        return [self._combine(results) for results in zip(*columns, strict=True)]

    def _samples(self, group: Group) -> Iterator[pb.Sample]:
        prompt = group.attempt.prompt
        messages = [pb.ChatMessage(role=m["role"], content=m["content"]) for m in prompt.messages]
        for index, trajectory in enumerate(group.trajectories):
            ending = self._stop_texts.get(int(trajectory.token_ids[-1]), "")
            yield pb.Sample(
                id=f"{prompt.id}.{group.attempt.group}.{index}",
                prompt=prompt.text,
                response=trajectory.text,
                label_json=prompt.label_json,
                messages=messages,
                rendered_prompt=prompt.rendered if self._renders else "",
                rendered_response=trajectory.text + ending if self._renders else "",
            )

    def _combine(self, results: Sequence[pb.ScoreResult | None]) -> Score | None:
        total, details = 0.0, {}
        for scorer, result in zip(self._scorers, results, strict=True):
            if result is None:
                return None
            title = scorer.reward.title
            total += scorer.reward.weight * result.reward
            details[title] = result.reward
            details |= {f"{title}/{name}": value for name, value in sorted(result.details.items())}
        return Score(total, details)
