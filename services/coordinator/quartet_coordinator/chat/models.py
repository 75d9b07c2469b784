"""The models that can take a turn: on the rollout replicas, or behind an OpenAI-compatible API."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from quartet.chat.messages import Conversation, Message, Messages, Schemas, with_arguments
from quartet.client.rollout import RolloutClient, Sampling
from quartet.client.sampler import Sampler
from quartet.client.types import Prompt, SampleRequest
from quartet.concurrency import together
from quartet.errors import BadRow, InputError
from quartet.reasoning import after_reasoning
from quartet_coordinator.chat.chat_api import ChatApi, Completion, RequestRefused
from quartet_coordinator.chat.chat_api import NoAnswer as NoAnswer
from quartet_coordinator.chat.template import Template
from quartet_coordinator.chat.tool_calls import Call, CallReader, call_of
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.agents import FrozenConfig
from quartet_coordinator.settings.data import DataConfig
from quartet_coordinator.settings.schema import Config

T = TypeVar("T")
_REASONING_TOKENS: int = FrozenConfig.model_fields["max_reasoning_tokens"].default


def _verdict_text(text: str, opening: str = "", *, is_cut_off: bool) -> str:
    """Returns a judge's answer without its reasoning, in which a grade would only be a thought.

    A verdict has to end the answer. An answer that was cut off gets an ending that is no verdict,
    since its `Score: 1` might have become `Score: 10`.
    """
    answer = after_reasoning(text, opening)
    return f"{answer or ''} [cut off]".lstrip() if is_cut_off or answer is None else answer


class LocalModel:
    def __init__(
        self,
        encoder: Encoder,
        sampler: Sampler,
        max_length: int,
        frozen: FrozenConfig | None = None,
        response_template: str | None = None,
    ) -> None:
        self.encoder, self.template, self.sampler = encoder, Template(encoder), sampler
        self.max_length, self.max_new_tokens = max_length, (frozen or encoder).max_new_tokens
        self._frozen, self._response_template, self._tools_work = frozen, response_template, False
        if response_template:
            # A faulty file is an error at the start, and not at the first call.
            CallReader("", None, response_template)

    @cached_property
    def calls(self) -> CallReader:
        template, tokenizer = self.template, self.encoder.tokenizer
        builtin = tokenizer.response_template if template.has_native_calls else None
        return CallReader(template.sample_call, builtin, self._response_template)

    def check_tools(self) -> None:
        """Refuses a model whose tool calls cannot be read, or that would never see a result."""
        if self._tools_work or not self.template.has_native_calls:
            return
        name = self.encoder.name
        if not self.template.shows_results():
            raise InputError(f"the chat template of {name} leaves out a tool's result")
        if not self.calls.can_read:
            raise InputError(
                f"{name} writes tool calls as {self.template.sample_call!r:.200}, which Quartet "
                "cannot read; describe that form in environment.response_template"
            )
        self._tools_work = True

    def sampling(self, policy: Sampling) -> Sampling:
        return self._sampling_at(self._frozen.temperature) if self._frozen else policy

    def _sampling_at(self, temperature: float) -> Sampling:
        stops, name = tuple(self.encoder.stop_texts), self._frozen.name if self._frozen else ""
        return Sampling(temperature, stops, (), RolloutClient.NO_VERSION, name)

    def _question(self, messages: Messages) -> list[int]:
        """A judge gives its reasons in its answer, so it thinks only if the config asks for it."""
        is_open = "enable_thinking" not in self.encoder.data.chat_template_kwargs
        variables = {"enable_thinking": False} if is_open else {}
        return self.template.opening(Conversation(messages, variables=variables))

    async def greedy(self, conversations: Sequence[Sequence[Message]]) -> list[str | NoAnswer]:
        """Returns a judge's answers. One that is cut off while it reasons gets more tokens."""
        extra = self._frozen.max_reasoning_tokens if self._frozen else _REASONING_TOKENS
        answers: dict[int, str | NoAnswer] = {}
        pending: dict[int, list[int]] = {}
        for number, messages in enumerate(conversations):
            try:
                if len(ids := self._question(messages)) >= self.max_length:
                    raise BadRow(f"it has {len(ids)} tokens, and max_length is {self.max_length}")
                pending[number] = ids
            except BadRow as error:
                answers[number] = NoAnswer(f"the question cannot be put: {error}")
        for limit in dict.fromkeys([self.max_new_tokens, self.max_new_tokens + extra]):
            requests = [
                SampleRequest(i, Prompt.of_ids(ids, min(limit, self.max_length - len(ids))), [0])
                for i, ids in pending.items()
            ]
            sampled = await self.sampler.answer(requests, self._sampling_at(0)) if requests else []
            for (number, ids), answer in zip(list(pending.items()), sampled, strict=True):
                opening, is_cut_off = self.encoder.decode(ids[-16:]), not answer.stopped
                answers[number] = _verdict_text(answer.text, opening, is_cut_off=is_cut_off)
                has_reasoned = after_reasoning(answer.text, opening) != answer.text
                if not (is_cut_off and has_reasoned and len(ids) + limit < self.max_length):
                    del pending[number]
        return [answers[number] for number in range(len(conversations))]


def for_the_api(message: Message) -> Message:
    return with_arguments(message, lambda call: json.dumps(call["arguments"]))


class RemoteModel:
    def __init__(self, frozen: FrozenConfig) -> None:
        self._frozen, self._api = frozen, ChatApi(frozen)
        # Once a judge has needed room to reason, it gets that at once and is not paid twice.
        self._needs_room_to_reason = False

    async def answer(
        self, messages: Sequence[Message], tools: Schemas = (), **settings: Any
    ) -> tuple[str, list[Call]]:
        """Returns the text and the tool calls of the model's turn as an agent."""
        frozen = self._frozen
        usual = {"temperature": frozen.temperature, "max_completion_tokens": frozen.max_new_tokens}
        fields = usual | {key: value for key, value in settings.items() if value is not None}
        fields |= {"messages": list(map(for_the_api, messages))}
        fields |= {"tools": tools} if tools else {}
        reply = await self._api.complete(fields, needs_temperature=frozen.temperature != 1)
        if reply.is_cut_off and reply.has_hidden_reasoning and not (reply.text or reply.tool_calls):
            raise NoAnswer(
                f"{frozen.name} used all its tokens before it began to answer; raise its "
                "max_new_tokens"
            )
        return reply.text, [call_of(call["id"], call) for call in reply.tool_calls]

    async def greedy(self, conversations: Sequence[Sequence[Message]]) -> list[str | NoAnswer]:
        """Returns a judge's answers. One that is cut off while it reasons gets more tokens."""
        return await together(map(self._verdict, conversations))

    async def _verdict(self, messages: Sequence[Message]) -> str | NoAnswer:
        try:
            reply = await self._judge(messages)
        except NoAnswer as error:
            return error
        return _verdict_text(reply.text, is_cut_off=reply.is_cut_off)

    async def _judge(self, messages: Sequence[Message]) -> Completion:
        frozen = self._frozen

        async def ask(max_tokens: int | None) -> Completion:
            fields = {"messages": list(map(for_the_api, messages)), "temperature": 0}
            limit = {"max_completion_tokens": max_tokens} if max_tokens else {}
            return await self._api.complete(fields | limit, needs_temperature=False)

        if not self._needs_room_to_reason:
            reply = await ask(frozen.max_new_tokens)
            has_reasoned = reply.has_hidden_reasoning or after_reasoning(reply.text) != reply.text
            if not (reply.is_cut_off and has_reasoned and frozen.max_reasoning_tokens):
                return reply
            self._needs_room_to_reason = True
        try:
            return await ask(frozen.max_new_tokens + frozen.max_reasoning_tokens)
        except RequestRefused as refusal:
            if "token" not in str(refusal):
                raise
            # The limit exceeds the model's context, so only the context limits the answer.
            return await ask(None)

    async def close(self) -> None:
        await self._api.close()


Model = LocalModel | RemoteModel


def frozen_model(frozen: FrozenConfig, config: Config, sampler: Sampler) -> Model:
    if frozen.url:
        return RemoteModel(frozen)
    data = DataConfig(
        max_length=frozen.max_length, chat_template_kwargs=frozen.chat_template_kwargs
    )
    encoder = Encoder(frozen.model, [], data, config.rollout.max_new_tokens, config.template_date)
    return LocalModel(encoder, sampler, encoder.max_length, frozen)


async def verdicts(
    judge: Model, questions: Sequence[str], read: Callable[[str], T | None], form: str
) -> list[T | NoAnswer]:
    """Returns the judge's verdicts. If `read` finds none, the judge is reminded of `form` once."""
    results: dict[int, T | NoAnswer] = {}
    chats = {i: [{"role": "user", "content": question}] for i, question in enumerate(questions)}
    for _ in range(2):
        answers = await judge.greedy(list(chats.values()))
        for number, answer in zip(list(chats), answers, strict=True):
            verdict = answer if isinstance(answer, NoAnswer) else read(answer)
            if verdict is None:
                results[number] = NoAnswer(f"the judge gave no verdict: {str(answer)[-200:]!r}")
                chats[number].append({"role": "assistant", "content": str(answer)})
                chats[number].append({"role": "user", "content": f"Now write only {form}."})
            else:
                results[number] = verdict
                del chats[number]
    return [results[number] for number in range(len(questions))]
