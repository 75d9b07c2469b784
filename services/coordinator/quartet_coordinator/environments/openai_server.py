"""The policy behind OpenAI's chat completions API, on loopback. A key stands for one agent."""

import asyncio
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from quartet.chat.messages import Message
from quartet.environment.episode import POLICY, LimitReached
from quartet.errors import BadRow, InputError
from quartet.sampling import MAX_STOP_STRINGS
from quartet_coordinator.chat.models import for_the_api
from quartet_coordinator.environments.conversation import Conversation, Turn
from quartet_coordinator.environments.episode import LiveEpisode, checked_messages

_MOST_BODY_BYTES = 16 << 20


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: str
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def plain(self) -> dict[str, Any]:
        parts = self.content or ""
        text = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": text}


class _Tool(BaseModel):
    type: Literal["function"]
    function: dict[str, Any]


class _Request(BaseModel):
    """Other fields are ignored: the run decides how the policy samples."""

    model: str = POLICY
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    n: Literal[1] | None = None

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if len(stops) > MAX_STOP_STRINGS or not all(stops):
            raise BadRow(f"give at most {MAX_STOP_STRINGS} stop strings, none of them empty")
        return stops


def _comparable(messages: Sequence[Message]) -> list[object]:
    return [
        (m["role"], m["content"].strip(), [call["function"] for call in m.get("tool_calls", ())])
        for m in messages
    ]


def _conversation(
    episode: LiveEpisode, agent: int, messages: Sequence[Message], tools: list[Any]
) -> Conversation:
    """Returns the longest chat that `messages` continue, or a new one if they continue none."""
    comparable = _comparable(messages)
    continued = [
        chat
        for chat in episode.conversations.values()
        if chat.key[0] == agent and chat.tools == tools and not chat.speaking.locked()
        if _comparable(chat.messages) == comparable[:-1][: len(chat.messages)]
    ]
    longest = max(continued, key=lambda chat: len(chat.turns), default=None)
    return longest or episode.new_conversation(agent, POLICY, tools)


def _error(status: int, kind: str, message: str, param: str | None = None) -> web.Response:
    fields = {"type": kind, "message": message, "param": param, "code": kind}
    return web.json_response({"error": fields}, status=status)


def _completion(request: _Request, chat: Conversation, turn: Turn) -> web.Response:
    answer, message = chat.answers[-1], dict(for_the_api(turn.message))
    ending = "tool_calls" if "tool_calls" in message else "stop" if answer.stopped else "length"
    total, written = len(chat.tokens.ids), len(answer.token_ids)
    usage = {"prompt_tokens": total - written, "completion_tokens": written, "total_tokens": total}
    choice = {"index": 0, "finish_reason": ending}
    reply = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
    reply |= {"model": request.model, "usage": usage}
    if not request.stream:
        choices = [choice | {"message": message}]
        return web.json_response(reply | {"object": "chat.completion", "choices": choices})
    for index, call in enumerate(message.get("tool_calls", ())):
        call["index"] = index
    chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    events = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    return web.Response(text=events, content_type="text/event-stream")


class OpenAIServer:
    def __init__(self) -> None:
        self._agents: dict[str, tuple[LiveEpisode, int]] = {}  # The key is its Authorization.
        self._runner: web.AppRunner | None = None
        self._starting = asyncio.Lock()

    async def open(self, episode: LiveEpisode, agent: int) -> tuple[str, str]:
        async with self._starting:
            if self._runner is None:
                app = web.Application(client_max_size=_MOST_BODY_BYTES)
                app.router.add_post("/v1/chat/completions", self._complete)
                runner = web.AppRunner(
                    app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
                )
                await runner.setup()
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
                self._runner = runner
        key = secrets.token_urlsafe(24)
        self._agents[f"Bearer {key}"] = episode, agent
        episode.cleanup.callback(self._agents.pop, f"Bearer {key}")
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1", key

    async def _complete(self, http: web.Request) -> web.Response:
        if (caller := self._agents.get(http.headers.get("Authorization", ""))) is None:
            return _error(401, "invalid_api_key", "the key is not that of a running episode")
        episode, agent = caller
        try:
            request = _Request.model_validate_json(await http.read())
            if task := asyncio.current_task():
                task.add_done_callback(episode.http_tasks.discard)
                episode.http_tasks.add(task)
            messages = checked_messages([message.plain() for message in request.messages])
            tools, stops = [tool.model_dump() for tool in request.tools or ()], request.stops
            chat = _conversation(episode, agent, messages, tools)
            with episode.being_served():
                async with chat.speaking:
                    limit = request.max_completion_tokens or request.max_tokens
                    new = messages[len(chat.messages) :]
                    turn = await episode.take_turn(chat, new, limit, stops)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            return _error(400, "invalid_request_error", cause)
        except (BadRow, InputError) as error:
            return _error(400, "invalid_request_error", str(error))
        except LimitReached as limit:
            return _error(400, "limit_reached", f"the episode has no {limit} left", str(limit))
        return _completion(request, chat, turn)

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()
