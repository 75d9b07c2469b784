"""A client of an OpenAI-compatible chat completions API."""

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx2

from quartet.errors import QuartetError, summary
from quartet_coordinator.chat.http import CONNECTIONS, Reply, http_client, post, without_query
from quartet_coordinator.chat.rate_limits import RateLimit, is_out_of_credit
from quartet_coordinator.settings.agents import FrozenConfig

log = logging.getLogger(__name__)

_PAUSES = (0, 1, 4, 16)  # Each try waits so many seconds, while the server fails or is unreachable.
# Quartet adds these fields by itself, and some APIs or models refuse them.
_OPTIONAL_FIELDS = ("temperature", "seed", "max_completion_tokens")
_UNSUPPORTED = re.compile(
    r"(?i)unsupported|not support|unrecognized|unknown|extra_forbidden|not permitted|not allowed"
    r"|deprecated|only (?:the default|1\b)"
)


class NoAnswer(Exception):
    """A model gave no answer. This loses an episode or a score, but does not end the run."""


class RequestRefused(NoAnswer):
    """The API finds fault with the request, so sending it again is of no use."""


@dataclass(frozen=True)
class Completion:
    text: str
    tool_calls: list[dict[str, Any]]
    is_cut_off: bool  # It reached the limit on its tokens.
    has_hidden_reasoning: bool  # Such reasoning counts towards that limit, but is not in the text.


def _read_completion(body: bytes) -> Completion | None:
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError, RecursionError):
        reply = json.loads(body)
        choice = reply["choices"][0]
        message, text = choice["message"], choice["message"].get("content") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        calls = [call | {"id": call["id"]} for call in message.get("tool_calls") or ()]
        usage = (reply.get("usage") or {}).get("completion_tokens_details") or {}
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        if isinstance(text, str):
            is_cut_off = choice.get("finish_reason") == "length"
            has_reasoning = reasoning or usage.get("reasoning_tokens") or (is_cut_off and not text)
            return Completion(text, calls, is_cut_off, bool(has_reasoning))
    return None


def _refused_field(reply: Reply, fields: Mapping[str, Any]) -> str | None:
    """Returns the optional field that the reply says is not supported, if there is one."""
    text = reply.body.decode(errors="replace")
    if reply.status not in (400, 422):
        return None
    # Some servers quote the whole request in their error, so the field that it blames comes first.
    blamed = re.search(r'"param": ?"(\w+)"|"loc": ?\["body", ?"(\w+)"', text)
    named = re.findall(r"\w+", text) if blamed is None else [blamed[1] or blamed[2]]
    field = next((name for name in named if name in _OPTIONAL_FIELDS and name in fields), None)
    # A limit on tokens may also be refused for its value, which another name would not mend.
    return field if field == "temperature" or _UNSUPPORTED.search(text) else None


class ChatApi:
    def __init__(self, frozen: FrozenConfig) -> None:
        self._frozen, self._client = frozen, http_client(frozen, use_proxy=True)
        base = urlsplit(str(frozen.url))
        self._url = base._replace(path=f"{base.path.rstrip('/')}/chat/completions").geturl()
        self._name = without_query(self._url)
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._rate_limit = RateLimit()
        self._unsupported: set[str] = set()
        self._extra_body = dict(frozen.extra_body)
        if variables := frozen.chat_template_kwargs:
            self._extra_body.setdefault("chat_template_kwargs", variables)

    def _supported(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields that the API has not refused, and `extra_body` does not replace."""
        kept = {name: value for name, value in fields.items() if name not in self._extra_body}
        if "max_tokens" in self._extra_body:
            kept.pop("max_completion_tokens", None)
        if "max_completion_tokens" in self._unsupported & kept.keys():
            kept["max_tokens"] = kept["max_completion_tokens"]
        return {name: value for name, value in kept.items() if name not in self._unsupported}

    async def complete(self, fields: Mapping[str, Any], *, needs_temperature: bool) -> Completion:
        """Sends `fields` with the model's name, without any optional field that is refused."""
        while True:
            sent = self._supported(fields)
            if needs_temperature and "temperature" in self._unsupported:
                raise QuartetError(
                    f"{self._name} refuses the temperature of the frozen model "
                    f"{self._frozen.name}; remove that setting"
                )
            reply = await self._post({"model": self._frozen.model, **sent, **self._extra_body})
            if (field := _refused_field(reply, sent)) is None:
                return self._completion(reply)
            if field not in self._unsupported:
                log.info("%s refuses %s, so requests go without it", self._name, field)
                self._unsupported.add(field)

    def _completion(self, reply: Reply) -> Completion:
        if reply.status in (401, 403, 404):
            raise QuartetError(
                f"{self._name} answers with status {reply.status}; check the url, model and "
                f"token_env of the frozen model {self._frozen.name}"
            )
        if is_out_of_credit(reply):
            raise QuartetError(f"{self._name} says that the account has no credit left")
        if reply.status != 200:
            error = RequestRefused if reply.status in (400, 422) else NoAnswer
            raise error(f"{self._name}: status {reply.status}, {reply.body!r:.200}")
        if (completion := _read_completion(reply.body)) is None:
            raise NoAnswer(f"{self._name} gave {reply.body!r:.200}, which is no chat completion")
        return completion

    async def _post(self, request: object) -> Reply:
        send = partial(post, self._client, self._url, request, self._frozen.timeout)
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            try:
                # A request holds the semaphore during a rate limit, which slows the others.
                async with self._connections:
                    reply = await self._rate_limit.send(send)
            except (httpx2.HTTPError, OSError) as error:
                fault = summary(error)
                continue
            if reply.status < 500 and reply.status != 408:
                return reply
            fault = f"status {reply.status}, {reply.body!r:.200}"
        raise NoAnswer(f"{self._name}: {fault}")

    async def close(self) -> None:
        await self._client.aclose()
