"""A user's reward service that speaks OpenRLHF's HTTP protocol."""

import asyncio
import contextlib
import json
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import httpx2

from quartet.errors import QuartetError, summary
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.chat.http import (
    CONNECTIONS,
    http_client,
    http_settings,
    post,
    without_query,
)
from quartet_coordinator.chat.rate_limits import RateLimit
from quartet_coordinator.scoring.grpc import timeout_message
from quartet_coordinator.settings.rewards import RewardConfig


def _number(value: Any) -> float | None:
    """Reads a scalar, or a list of one scalar, which is how servers answer for one sample."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return float(value) if isinstance(value, int | float) else None


def read_reply(sample_id: str, body: bytes) -> pb.ScoreResult:
    with contextlib.suppress(ValueError, RecursionError, OverflowError):
        reply = json.loads(body)
        if isinstance(reply, dict) and (reward := _number(reply.get("rewards"))) is not None:
            logs = reply.get("extra_logs")
            others = logs if isinstance(logs, dict) else {}
            others["scores"] = reply.get("scores", reward)
            details = {k: n for k, v in others.items() if (n := _number(v)) is not None}
            return pb.ScoreResult(id=sample_id, reward=reward, details=details)
    fault = f'it gave {body!r:.100}, with no one number as "rewards"'
    return pb.ScoreResult(id=sample_id, error=fault)


class HttpBackend:
    """One sample goes in each request, since servers of this protocol may assume so."""

    runs_function = False

    def __init__(self, reward: RewardConfig) -> None:
        self._reward = reward
        self._host, self._port, _ = http_settings(reward)
        self.unreachable = False
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._client = http_client(reward)
        self._rate_limit = RateLimit()
        self._name = without_query(reward.url)

    async def connect(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                opening = asyncio.open_connection(self._host, self._port)
                (await asyncio.wait_for(opening, 10))[1].close()
                return
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise QuartetError(
                        f"the custom reward service at {self._name} does not answer; "
                        f"is it running? ({summary(error)})"
                    ) from error
            await asyncio.sleep(0.2)

    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        self.unreachable = False
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: pb.Sample) -> pb.ScoreResult:
        label = json.loads(sample.label_json)
        request = {
            "query": [sample.rendered_prompt + sample.rendered_response],
            "prompts": [sample.rendered_prompt],
            "labels": ["" if label is None else label],
            "rows": [json.loads(sample.row_json or "{}")],
        }
        send = partial(post, self._client, str(self._reward.url), request, self._reward.timeout)
        try:
            async with self._connections:
                reply = await self._rate_limit.send(send)
            if not 200 <= reply.status < 300:
                raise httpx2.HTTPError(f"status {reply.status}, {reply.body!r:.200}")
            return read_reply(sample.id, reply.body)
        except TimeoutError:
            return pb.ScoreResult(id=sample.id, error=timeout_message(self._reward))
        except (httpx2.HTTPError, OSError, ValueError) as error:
            self.unreachable |= isinstance(error, httpx2.ConnectError)
            return pb.ScoreResult(id=sample.id, error=f"{self._name}: {summary(error)}")

    async def close(self) -> None:
        await self._client.aclose()
