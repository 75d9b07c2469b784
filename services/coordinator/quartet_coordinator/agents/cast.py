"""The models that can take a turn: on the rollout replicas, or behind an OpenAI-compatible API."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import httpx2

from quartet.errors import InputError, QuartetError, summary
from quartet_coordinator.agents.template import Message, Schemas, Template
from quartet_coordinator.agents.tool_calls import Call, CallReader, call_of
from quartet_coordinator.clients.http import CONNECTIONS, http_client, post
from quartet_coordinator.clients.rollout import RolloutClient, Sampling
from quartet_coordinator.clients.samplers import Samplers
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.agents import Frozen
from quartet_coordinator.config.data import Data
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.rows import BadRow
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.types import Attempt, Prompt

T = TypeVar("T")
_PAUSES = (0, 1, 4, 16)  # seconds before each try


class NoAnswer(Exception):
    """It costs an episode or a score, and not the run."""


class LocalModel:
    def __init__(
        self, encoder: Encoder, samplers: Samplers, max_length: int, frozen: Frozen | None = None
    ) -> None:
        config = encoder.config
        self.encoder, self.template, self.samplers = encoder, Template(encoder), samplers
        self.max_length, self._frozen = max_length, frozen
        self.max_new_tokens = (frozen or config.rollout).max_new_tokens
        self._tools_work = False
        self.calls = CallReader(
            self.template.source if self.template.knows_tools else "",
            encoder.tokenizer.response_template if self.template.knows_tools else None,
            None if frozen else config.environment.response_template,
        )

    def check_tools(self) -> None:
        """Or it would be trained with every call refused, or with no result ever shown."""
        if self._tools_work or not self.template.knows_tools:
            return
        name, (call, after) = self.encoder.config.model.name, self.template.sample_exchange()
        if "42!" not in after:
            raise InputError(f"the chat template of {name} leaves out a tool's result")
        calls = self.calls.read(call, "", [], 0)[1]
        if self.calls.is_guessed and [own.name for own in calls] != ["probe"]:
            raise InputError(
                f"{name} writes tool calls as {call!r:.200}, which Quartet cannot read; describe "
                "that form in environment.response_template"
            )
        self._tools_work = True

    def sampling(self, policy: Sampling) -> Sampling:
        return self._alone(self._frozen.temperature) if self._frozen else policy

    def _alone(self, temperature: float) -> Sampling:
        stops, name = tuple(self.encoder.stop_texts), self._frozen.name if self._frozen else ""
        return Sampling(temperature, stops, (), RolloutClient.NO_VERSION, name)

    async def likeliest(self, conversations: Sequence[Sequence[Message]]) -> list[str | NoAnswer]:
        answers: dict[int, str | NoAnswer] = {}
        attempts = []
        for number, messages in enumerate(conversations):
            try:
                ids = self.template.opening(messages)
                if (room := min(self.max_new_tokens, self.max_length - len(ids))) < 1:
                    raise BadRow(f"it has {len(ids)} tokens, and max_length is {self.max_length}")
                attempts.append(Attempt(number, Prompt.of_ids(ids, room), [0]))
            except BadRow as error:
                answers[number] = NoAnswer(f"the question cannot be put: {error}")
        found = await self.samplers.answer(attempts, self._alone(0))
        answers |= {own.group: answer.text for own, answer in zip(attempts, found, strict=True)}
        return [answers[number] for number in range(len(conversations))]


def for_the_api(message: Message) -> Message:
    calls = [
        call | {"function": own | {"arguments": json.dumps(own["arguments"])}}
        for call in message.get("tool_calls", ())
        for own in [call["function"]]
    ]
    return {**message, "tool_calls": calls} if calls else message


class RemoteModel:
    def __init__(self, frozen: Frozen) -> None:
        self._frozen, self._client = frozen, http_client(frozen)
        self._url = f"{str(frozen.url).rstrip('/')}/chat/completions"
        self._places = asyncio.Semaphore(CONNECTIONS)

    async def answer(
        self, messages: Sequence[Message], tools: Schemas = (), **settings: Any
    ) -> tuple[str, list[Call]]:
        frozen = self._frozen
        usual = {"temperature": frozen.temperature, "max_completion_tokens": frozen.max_new_tokens}
        request = usual | {key: value for key, value in settings.items() if value is not None}
        request |= {"model": frozen.model, "messages": list(map(for_the_api, messages))}
        body = await self._post(request | ({"tools": tools} if tools else {}))
        with contextlib.suppress(
            AttributeError, LookupError, TypeError, ValueError, RecursionError
        ):
            message = json.loads(body)["choices"][0]["message"]
            calls = [call_of(call["id"], call) for call in message.get("tool_calls") or ()]
            if isinstance(text := message.get("content") or "", str):
                return text, calls
        raise NoAnswer(f"{self._url} gave {body!r:.200}, which is no chat completion")

    async def _post(self, request: object) -> bytes:
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            try:
                async with self._places, asyncio.timeout(self._frozen.timeout):
                    status, body = await post(self._client, self._url, request)
            except (httpx2.HTTPError, OSError) as error:
                fault = summary(error)
                continue
            if status == 200:
                return body
            fault = f"status {status}, {body!r:.200}"
            if status in (401, 403, 404):
                raise QuartetError(
                    f"{self._url} answers with status {status}; check the url, model and "
                    f"token_env of the frozen model {self._frozen.name}"
                )
            if status < 500 and status not in (408, 429):
                break
        raise NoAnswer(f"{self._url}: {fault}")

    async def likeliest(self, conversations: Sequence[Sequence[Message]]) -> list[str | NoAnswer]:
        async def one(messages: Sequence[Message]) -> str | NoAnswer:
            try:
                return (await self.answer(messages, temperature=0))[0]
            except NoAnswer as error:
                return error

        return await together(map(one, conversations))

    async def close(self) -> None:
        await self._client.aclose()


Model = LocalModel | RemoteModel


def frozen_model(frozen: Frozen, config: Config, samplers: Samplers) -> Model:
    if frozen.url:
        return RemoteModel(frozen)
    model = config.model.model_copy(update={"name": frozen.model})
    encoder = Encoder(
        config.model_copy(update={"model": model, "data": Data(max_length=frozen.max_length)})
    )
    return LocalModel(encoder, samplers, encoder.max_length, frozen)


async def verdicts(
    judge: Model, questions: Sequence[str], read: Callable[[str], T | None], reminder: str
) -> list[T | NoAnswer]:
    """An answer that cannot be read gets one `reminder` of the form that it should have."""
    found: dict[int, T | NoAnswer] = {}
    chats = {i: [{"role": "user", "content": own}] for i, own in enumerate(questions)}
    for _ in range(2):
        answers = await judge.likeliest(list(chats.values()))
        for number, answer in zip(list(chats), answers, strict=True):
            verdict = answer if isinstance(answer, NoAnswer) else read(answer)
            if verdict is None:
                found[number] = NoAnswer(f"the judge gave no verdict: {str(answer)[-200:]!r}")
                chats[number].append({"role": "assistant", "content": str(answer)})
                chats[number].append({"role": "user", "content": reminder})
            else:
                found[number] = verdict
                del chats[number]
    return [found[number] for number in range(len(questions))]
