"""A user's reward service that speaks OpenRLHF's HTTP protocol."""

import asyncio
import contextlib
import json
import ssl
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx2

from quartet.errors import InputError, QuartetError, summary
from quartet.rpc.credentials import Credentials, Tls, read_token
from quartet.rpc.network import is_loopback
from quartet.telemetry.spans import carrier
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.clients.score_hosts import lateness, read_authority
from quartet_coordinator.config.agents import Frozen
from quartet_coordinator.config.rewards import Reward

CONNECTIONS = 32
_MOST_REPLY_BYTES = 1 << 20


def http_settings(reward: Reward | Frozen) -> tuple[str, int, Credentials]:
    """Its host, its port and what it is called with."""
    try:
        parts = urlsplit(reward.url or "")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https"):
        raise InputError("a url should have the form https://HOST:PORT/PATH")
    if "@" in parts.netloc:
        raise InputError("a password in a url would be kept in the run folder; use token_env")
    if parts.scheme == "http" and not (is_loopback(host) or reward.plaintext):
        raise InputError(f"{reward.url} is not encrypted; use https, or set plaintext = true")
    token = read_token(reward.token_env) if reward.token_env else ""
    tls = Tls(read_authority(reward.ca_file)) if reward.ca_file else None
    return host, port or {"http": 80, "https": 443}[parts.scheme], Credentials(token, tls)


def http_client(service: Reward | Frozen) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        headers=http_settings(service)[2].metadata,
        verify=ssl.create_default_context(cafile=service.ca_file),
        limits=httpx2.Limits(max_keepalive_connections=CONNECTIONS),
        timeout=None,
        trust_env=False,
    )


async def post(client: httpx2.AsyncClient, url: str, request: object) -> tuple[int, bytes]:
    """The reply's status and body."""
    body = b""
    async with client.stream("POST", url, json=request, headers=carrier()) as response:
        async for piece in response.aiter_bytes():
            if len(body := body + piece) > _MOST_REPLY_BYTES:
                raise httpx2.HTTPError("its reply is over 1 MiB")
    return response.status_code, body


def _number(value: Any) -> float | None:
    """Of a scalar or a list of one, which is how servers answer for one sample."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return float(value) if isinstance(value, int | float) else None


def read_reply(sample_id: str, body: bytes) -> pb.ScoreResult:
    with contextlib.suppress(ValueError, RecursionError, OverflowError):
        reply = json.loads(body)
        if isinstance(reply, dict) and (reward := _number(reply.get("rewards"))) is not None:
            logs = reply.get("extra_logs")
            others = {
                **(logs if isinstance(logs, dict) else {}),
                "scores": reply.get("scores", reward),
            }
            details = {k: n for k, v in others.items() if (n := _number(v)) is not None}
            return pb.ScoreResult(id=sample_id, reward=reward, details=details)
    return pb.ScoreResult(
        id=sample_id, error=f'it gave {body!r:.100}, with no one number as "rewards"'
    )


class HttpHost:
    """One sample goes in each request, since servers of this protocol may assume so."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._host, self._port, _ = http_settings(reward)
        self.away = False
        self._places = asyncio.Semaphore(CONNECTIONS)
        self._client = http_client(reward)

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
                        f"the custom reward service at {self._reward.url} does not answer; "
                        f"is it running? ({summary(error)})"
                    ) from error
            await asyncio.sleep(0.2)

    async def score(self, samples: Sequence[pb.Sample]) -> Sequence[pb.ScoreResult]:
        self.away = False
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: pb.Sample) -> pb.ScoreResult:
        label = json.loads(sample.label_json)
        request = {
            "query": [sample.rendered_prompt + sample.rendered_response],
            "prompts": [sample.rendered_prompt],
            "labels": ["" if label is None else label],
        }
        try:
            async with self._places, asyncio.timeout(self._reward.timeout):
                return read_reply(sample.id, await self._post(request))
        except TimeoutError:
            return pb.ScoreResult(id=sample.id, error=lateness(self._reward))
        except (httpx2.HTTPError, OSError, ValueError) as error:
            self.away |= isinstance(error, httpx2.ConnectError)
            return pb.ScoreResult(id=sample.id, error=f"{self._reward.url}: {summary(error)}")

    async def _post(self, request: object) -> bytes:
        status, body = await post(self._client, str(self._reward.url), request)
        if not 200 <= status < 300:
            raise httpx2.HTTPError(f"status {status}, {body!r:.200}")
        return body

    async def close(self) -> None:
        await self._client.aclose()
