"""Calling a user's HTTP service."""

import ssl
from urllib.parse import urlsplit

import httpx2

from quartet.errors import InputError
from quartet.rpc.credentials import Credentials, Tls, read_token
from quartet.rpc.network import is_loopback
from quartet.telemetry.spans import carrier
from quartet_coordinator.clients.score_hosts import read_authority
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
