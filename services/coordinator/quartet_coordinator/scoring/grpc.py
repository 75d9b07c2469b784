"""Scorer backends on gRPC: Quartet's reward service, or a user's service."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import grpc

from quartet.errors import QuartetError
from quartet.functions import FunctionFile
from quartet.rpc.credentials import Credentials, Tls, read_token
from quartet.rpc.network import is_loopback, split_address
from quartet.rpc.peer import Peer, ServiceError
from quartet.rpc.settings import MAX_MESSAGE_BYTES
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ScorerRegistryServiceStub, ScoringServiceStub
from quartet_coordinator.chat.http import read_authority
from quartet_coordinator.cluster.requests import model_spec
from quartet_coordinator.settings.model import ModelConfig
from quartet_coordinator.settings.rewards import RewardConfig

# gRPC servers take messages of 4 MiB by default. The rest is room for the request's other fields.
_CALL_BYTES = (4 << 20) - (64 << 10)
_MOST_CALL_SAMPLES = 4096
_DESCRIBE_SECONDS = 30
_SMALLER = "raise its grpc.max_receive_message_length, or list fewer `columns` in its table"
_MOST_SAMPLE_BYTES = MAX_MESSAGE_BYTES - (64 << 10)


class ScorerBackend(Protocol):
    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        """Returns the results, unchecked. A failure that may pass is a result with an `error`."""


class CustomBackend(ScorerBackend, Protocol):
    unreachable: bool  # The last call could not reach the service.
    runs_function: bool  # It is a `quartet serve reward`.

    async def connect(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


def timeout_message(reward: RewardConfig) -> str:
    return f"no answer within its timeout of {reward.timeout:g} s"


def split_into_calls(
    samples: Sequence[pb.Sample], *, whole_groups: bool = False
) -> Iterator[Sequence[pb.Sample]]:
    """Yields runs of samples that any gRPC server takes. A larger sample is yielded alone.

    With `whole_groups`, a group is divided only if Quartet's service would not take it whole.
    """
    start, size = 0, 0
    for index, sample in enumerate(samples):
        sample_size = sample.ByteSize()
        is_tied = (
            whole_groups and sample.HasField("group") and sample.group == samples[index - 1].group
        )
        limit = _MOST_SAMPLE_BYTES if is_tied else _CALL_BYTES
        is_full = size + sample_size > limit or index - start == _MOST_CALL_SAMPLES
        if is_full and index > start:
            yield samples[start:index]
            start, size = index, 0
        size += sample_size
    if samples:
        yield samples[start:]


def _too_large(sample: pb.Sample) -> str:
    return (
        f"the sample has {sample.ByteSize() / 2**20:,.1f} MiB with its row, which is more than "
        "the reward service takes"
    )


class GrpcBackend:
    def __init__(self, reward: RewardConfig, peer: Peer) -> None:
        self._reward, self._peer = reward, peer
        self._stub = ScoringServiceStub(peer.channel)
        self._id = ""
        self.unreachable = False
        # The service times each call of a function, so the whole request needs no deadline.
        self.runs_function = bool(reward.function) or reward.rule == "math"

    async def load(self, settings: ModelConfig) -> pb.Signature:
        reward, peer = self._reward, self._peer
        request = pb.LoadScorerRequest(rule=reward.rule or "")
        if reward.model:
            spec = await model_spec(peer, reward.model, settings)
            request.model.CopyFrom(pb.ModelScorer(model=spec, label=reward.label or ""))
        elif reward.function:
            request.function.CopyFrom(FunctionFile.read(reward.function).message)
            request.workers = 0 if reward.workers == "auto" else reward.workers
        stub = ScorerRegistryServiceStub(peer.channel)
        with peer.errors(users_input=True):
            loaded = await stub.LoadScorer(request, metadata=peer.metadata)
        self._id = loaded.scorer_id
        return loaded.signature

    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        self.unreachable = False
        if len(samples) == 1 and samples[0].ByteSize() > _MOST_SAMPLE_BYTES:
            return [pb.ScoreResult(id=samples[0].id, error=_too_large(samples[0]))]
        timeout = min(self._reward.timeout, 1e8)
        request = pb.ScoreRequest(
            samples=samples, scorer_id=self._id, sample_timeout_seconds=timeout
        )
        try:
            with self._peer.errors():
                response = await self._stub.Score(
                    request,
                    metadata=self._peer.metadata,
                    timeout=None if self.runs_function else timeout,
                )
        except ServiceError as error:
            if self._reward.is_custom and error.code is grpc.StatusCode.UNAUTHENTICATED:
                raise QuartetError(
                    f"{self._peer} answers UNAUTHENTICATED; name its own token with token_env"
                ) from error
            late = error.code is grpc.StatusCode.DEADLINE_EXCEEDED
            if not (late or self._reward.is_custom or error.code is grpc.StatusCode.INTERNAL):
                raise
            self.unreachable = error.code is grpc.StatusCode.UNAVAILABLE
            fault = timeout_message(self._reward) if late else f"{error} [{error.code.name}]"
            if error.code is grpc.StatusCode.RESOURCE_EXHAUSTED and request.ByteSize() > 4 << 20:
                fault = f"{_too_large(samples[0])}; {_SMALLER}"
            return [pb.ScoreResult(id=sample.id, error=fault) for sample in samples]
        return response.results


def custom_credentials(reward: RewardConfig) -> Credentials:
    """Nothing here comes from QUARTET_TOKEN or QUARTET_CERTS."""
    assert reward.address is not None
    local = is_loopback(split_address(reward.address)[0])
    token = read_token(reward.token_env) if reward.token_env else ""
    if reward.certs:
        folder = Path(reward.certs)
        return Credentials(token, Tls.read(folder)) if token else Credentials.read(folder)
    if reward.ca_file:
        return Credentials(token, Tls(read_authority(reward.ca_file)))
    return Credentials(token, None if local or reward.plaintext else Tls())


class CustomGrpcBackend(GrpcBackend):
    def __init__(self, reward: RewardConfig) -> None:
        assert reward.address is not None
        options = [
            # A name may stand for several replicas.
            ("grpc.lb_policy_name", "round_robin"),
            # With their default settings, servers hang up on pings more often than every 5 minutes.
            ("grpc.keepalive_time_ms", 600_000),
        ]
        peer = Peer("custom reward", reward.address, custom_credentials(reward), options)
        super().__init__(reward, peer)

    async def connect(self, seconds: float) -> None:
        await self._peer.connect(seconds)
        # A function behind `quartet serve reward` is timed by the sample, as in a run.
        with contextlib.suppress(ServiceError):
            self.runs_function = bool((await self._peer.describe(_DESCRIBE_SECONDS)).functions)

    async def close(self) -> None:
        await self._peer.close()
