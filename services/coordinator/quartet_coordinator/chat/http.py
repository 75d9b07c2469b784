"""Requests to a user's HTTP service."""

import asyncio
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from quartet.errors import InputError
from quartet.rpc.credentials import Credentials, Tls, read_token
from quartet.rpc.network import is_loopback
from quartet.telemetry.spans import carrier
from quartet_coordinator.settings.agents import FrozenConfig
from quartet_coordinator.settings.rewards import RewardConfig

CONNECTIONS = 32
_MOST_REPLY_BYTES = 1 << 20


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes


def read_authority(path: str) -> bytes:
    try:
        ssl.create_default_context(cafile=path)
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"ca_file: cannot read certificates from {path}") from error


def without_query(url: str | None) -> str:
    """Returns the URL as messages and logs may show it, since a query can hold a key."""
    return (url or "").partition("?")[0]


def http_settings(service: RewardConfig | FrozenConfig) -> tuple[str, int, Credentials]:
    """Checks the service's URL, and returns its host, its port and the credentials for it."""
    try:
        parts = urlsplit(service.url or "")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https"):
        raise InputError("a url should have the form https://HOST:PORT/PATH")
    if "@" in parts.netloc:
        raise InputError("a password in a url would be kept in the run folder; use token_env")
    if parts.scheme == "http" and not (is_loopback(host) or service.plaintext):
        raise InputError(
            f"{without_query(service.url)} is not encrypted; use https, or set plaintext = true"
        )
    token = read_token(service.token_env) if service.token_env else ""
    tls = Tls(read_authority(service.ca_file)) if service.ca_file else None
    return host, port or {"http": 80, "https": 443}[parts.scheme], Credentials(token, tls)


def http_client(
    service: RewardConfig | FrozenConfig, *, use_proxy: bool = False
) -> httpx2.AsyncClient:
    """With `use_proxy`, `HTTPS_PROXY` and `NO_PROXY` apply to an https URL beyond loopback.

    Plain HTTP never takes a proxy, which could read its key and its text.
    """
    host, _, credentials = http_settings(service)
    is_remote_https = urlsplit(str(service.url)).scheme == "https" and not is_loopback(host)
    try:
        return httpx2.AsyncClient(
            headers=credentials.metadata,
            verify=ssl.create_default_context(cafile=service.ca_file),
            limits=httpx2.Limits(max_keepalive_connections=CONNECTIONS),
            timeout=None,
            trust_env=use_proxy and is_remote_https,
        )
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        # The error may quote the proxy's password.
        raise InputError(
            "a proxy variable, such as HTTPS_PROXY, cannot be used; it should have the form "
            "http://HOST:PORT"
        ) from error


async def post(client: httpx2.AsyncClient, url: str, request: object, timeout: float) -> Reply:
    body = b""
    async with (
        asyncio.timeout(timeout),
        client.stream("POST", url, json=request, headers=carrier()) as response,
    ):
        async for piece in response.aiter_bytes():
            if len(body := body + piece) > _MOST_REPLY_BYTES:
                raise httpx2.HTTPError("its reply is over 1 MiB")
    return Reply(response.status_code, response.headers, body)
