"""An episode while it is played: its conversations, its limits, and what it asks for."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from quartet.batch import Ints
from quartet.chat import messages as chat_messages
from quartet.chat.messages import Message, Schemas, read_messages
from quartet.client.rollout import Sampling
from quartet.client.types import SampleRequest, Trajectory
from quartet.environment.episode import POLICY, LimitReached
from quartet.errors import BadRow
from quartet_coordinator.chat.models import LocalModel, Model, NoAnswer
from quartet_coordinator.chat.tool_calls import Call, assistant_message
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.environments.conversation import Conversation, Turn
from quartet_coordinator.environments.turn_batcher import Request, TurnBatcher
from quartet_coordinator.scoring.scorers import Scorers
from quartet_coordinator.settings.agents import EnvironmentConfig

# No tokenizer comes near this, so longer text is over the limit without being tokenised.
_MOST_CHARACTERS_PER_TOKEN = 64
MOST_STOP_STRINGS = 4
_SURROGATES = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class RolloutContext:
    """What a batch of episodes has in common."""

    settings: EnvironmentConfig
    models: Mapping[str, Model]
    scorers: Scorers
    waves: TurnBatcher
    sampling: Sampling
    held_out: bool
    # Gives an agent the URL and the key of an endpoint, for as long as the episode lasts.
    open_endpoint: Callable[["LiveEpisode", int], Any]
    top_p: float


def checked_messages(given: Sequence[Any]) -> list[Message]:
    """With the arguments of any tool calls as objects."""
    text = _SURROGATES.sub("\ufffd", json.dumps(given, ensure_ascii=False))
    return list(read_messages(json.loads(text), "messages"))


class LiveEpisode:
    def __init__(self, scene: RolloutContext, attempt: SampleRequest, number: int) -> None:
        self._scene, self.request, self.number = scene, attempt, number
        self._seed = attempt.seeds[number]
        self._turns_left, self._tokens_left = scene.settings.max_turns, scene.settings.max_tokens
        self._scored = 0
        self.conversations: dict[tuple[int, int], Conversation] = {}
        self.limit = ""  # the last that it reached
        self.was_refused = False  # a turn, for a limit
        self.waiting = 0
        self.requests: set[asyncio.Task[Any]] = set()  # to its endpoints
        self.ending = contextlib.ExitStack()
        self.ending.callback(lambda: [task.cancel() for task in self.requests])
        self.ending.enter_context(scene.waves.expecting(self))

    @property
    def start(self) -> dict[str, Any]:
        prompt, policy = self.request.prompt, self._scene.models[POLICY]
        assert isinstance(policy, LocalModel)
        return {
            "function": prompt.environment,
            "prompt": prompt.text,
            "messages": prompt.messages,
            "tools": prompt.tools,
            "rendered": prompt.rendered,
            "policy": {
                "name": policy.encoder.name,
                "max_tokens": min(policy.max_length, self._scene.settings.max_tokens),
                "max_new_tokens": policy.max_new_tokens,
                "temperature": self._scene.sampling.temperature,
                "top_p": self._scene.top_p,
            },
            "label": json.loads(prompt.label_json),
            "held_out": self._scene.held_out,
            # The same in a group, whose episodes are compared with each other.
            "seed": self.request.seeds[0],
        }

    @contextlib.contextmanager
    def being_served(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        except LimitReached as limit:
            self.limit, self.was_refused = str(limit), True
            raise
        finally:
            self.waiting -= 1
            self._scene.waves.notify()

    async def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        serve = {"turn": self._turn, "score": self._score, "endpoint": self._endpoint}
        serve["completion"] = self._completion
        try:
            with self.being_served():
                return {"result": await serve[request["kind"]](request)}
        except LimitReached as limit:
            return {"limit": str(limit)}
        except (BadRow, NoAnswer) as error:
            return {"error": str(error)}

    async def _endpoint(self, request: Mapping[str, Any]) -> Any:
        return await self._scene.open_endpoint(self, request["agent"])

    async def _score(self, request: Mapping[str, Any]) -> float:
        scorers, prompt, name = self._scene.scorers, self.request.prompt, request["name"]
        if not scorers.titles or name not in (None, *scorers.titles):
            raise NoAnswer(
                f"the run's [[rewards]] are {scorers.titles}, which has no {name or 'any'}"
            )
        if request["prompt"] is not None:
            text = checked_messages([{"role": "user", "content": request["prompt"]}])[0]["content"]
            prompt = replace(prompt, text=text, rendered=text, messages=())
        (response,) = checked_messages([{"role": "assistant", "content": request["response"]}])
        self._scored += 1
        key = f"{self.request.group}.{self.number}.asked-{self._scored}"
        answers = (answer.text for chat in self.conversations.values() for answer in chat.answers)
        is_sampled = response["content"] in answers
        sample = scorers.sample(key, prompt, response["content"], "" if is_sampled else None)
        if name:
            reward = await scorers.score_alone(name, sample)
        else:
            (score,) = await scorers.score_samples([sample])
            reward = score.reward if score else None
        if reward is None:
            raise NoAnswer("the response could not be scored; the log has the cause")
        return reward

    def converse(self, agent: int, model: str, tools: Schemas) -> Conversation:
        """A further conversation of that agent."""
        if model not in self._scene.models:
            raise NoAnswer(f"there is no model {model!r:.80}; give it a [[frozen]] table")
        key = agent, sum(own == agent for own, _ in self.conversations)
        self.conversations[key] = Conversation(key, self._scene.models[model], tools)
        return self.conversations[key]

    async def _turn(self, request: Mapping[str, Any]) -> dict[str, Any]:
        chat = self.conversations.get((request["agent"], 0))
        chat = chat or self.converse(request["agent"], request["model"], request["tools"])
        async with chat.speaking:
            # The environment may have given up waiting for an answer.
            del chat.turns[request["turn"] :]
            new = checked_messages(request["messages"])
            turn = await self.take_turn(chat, new, request["max_new_tokens"])
        return {"message": turn.message, "calls": list(map(asdict, turn.calls))}

    async def _completion(self, request: Mapping[str, Any]) -> dict[str, Any]:
        chat = self.conversations.get((request["agent"], 0))
        chat = chat or self.converse(request["agent"], request["model"], [])
        model, stop = chat.model, request["stop"]
        ids, most = request["token_ids"], request["max_new_tokens"]
        if not isinstance(model, LocalModel):
            raise NoAnswer("a model behind an API takes no token ids")
        if not all(0 <= token < model.encoder.vocab_size for token in ids):
            raise BadRow("a token is outside the vocabulary")
        if most < 1 or len(stop) > MOST_STOP_STRINGS or not all(stop):
            raise BadRow(f"it needs room for a token, and at most {MOST_STOP_STRINGS} stop strings")
        async with chat.speaking:
            del chat.turns[request["turn"] :]
            context, answer = await self._go_on(chat, model, ids, most, stop, self._next_seed(chat))
            asked = [{"role": "user", "content": model.encoder.decode(ids)}]
            chat.turns.append(
                Turn(asked, assistant_message(answer.text, []), [], (context, answer))
            )
        numbers = {"token_ids": answer.token_ids.tolist(), "logprobs": answer.logprobs.tolist()}
        return {"text": answer.text, "stopped": answer.stopped, **numbers}

    def _next_seed(self, chat: Conversation) -> int:
        """It uses up a turn."""
        if not self._turns_left:
            raise LimitReached("turns")
        self._turns_left -= 1
        place = (*chat.key, len(chat.turns))
        return seeds(1, self._seed, place)[0] if any(place) else self._seed

    async def take_turn(
        self, chat: Conversation, new: Sequence[Message], most: Any, stop: Sequence[str] = ()
    ) -> Turn:
        if not new or not (most is None or (isinstance(most, int) and most > 0)):
            raise BadRow("a turn needs a message, and any limit on its tokens must be 1 or more")
        size = sum(len(message["content"]) for message in new)
        if size > _MOST_CHARACTERS_PER_TOKEN * self._tokens_left:
            raise LimitReached("tokens")
        seed = self._next_seed(chat)
        if isinstance(chat.model, LocalModel):
            turn = await self._sample(chat, chat.model, new, most, stop, seed)
        else:
            text, calls = await chat.model.answer(
                [*chat.messages, *new], chat.tools, seed=seed >> 32, max_completion_tokens=most
            )
            turn = Turn(new, assistant_message(text, calls), calls)
        chat.turns.append(turn)
        return turn

    def _so_far(self, chat: Conversation, new: Sequence[Message]) -> chat_messages.Conversation:
        """The policy gets the row's variables, and its tools in a chat on the row's prompt."""
        row, tools = self.request.prompt, chat.tools
        if chat.model is not self._scene.models[POLICY]:
            return chat_messages.Conversation(chat.messages, tools)
        first = chat.turns[0].asked if chat.turns else new
        tools = tools or (row.tools if last_question(first) == row.text else ())
        return chat_messages.Conversation(chat.messages, tools, row.variables)

    async def _sample(
        self,
        chat: Conversation,
        model: LocalModel,
        new: Sequence[Message],
        most: int | None,
        stop: Sequence[str],
        seed: int,
    ) -> Turn:
        if chat.tools:
            model.check_tools()
        known, template, so_far = chat.tokens.ids, model.template, self._so_far(chat, new)
        context = (
            template.bridge(so_far, new, int(known[-1]))
            if chat.turns
            else template.opening(so_far.of(new))
        )
        wanted = min(most or model.max_new_tokens, model.max_new_tokens)
        sampled = await self._go_on(chat, model, context, wanted, stop, seed)
        # As in OpenAI's API, a client does not get its stop string.
        text = min((sampled[1].text.partition(own)[0] for own in stop), default=sampled[1].text)
        calls: list[Call] = []
        if chat.tools:
            before = model.encoder.decode(context[-64:])
            text, calls = model.calls.read(text, before, chat.tools, len(chat.turns))
        return Turn(new, assistant_message(text, calls), calls, sampled)

    async def _go_on(
        self,
        chat: Conversation,
        model: LocalModel,
        context: Sequence[int],
        wanted: int,
        stop: Sequence[str],
        seed: int,
    ) -> tuple[Ints, Trajectory]:
        known = chat.tokens.ids
        ids = np.concatenate([known, np.array(context, "<i4")])
        room = min(wanted, model.max_length - len(ids), self._tokens_left - len(context))
        if room < 1:
            raise LimitReached("tokens")
        if not len(ids):
            raise BadRow("the chat's first message has no tokens")
        self._tokens_left -= len(context)
        sampling = model.sampling(self._scene.sampling)
        sampling = replace(sampling, stop_strings=tuple(stop)) if stop else sampling
        order = (self.request.group, self.number, *chat.key)
        request = Request(self, order, sampling, ids, len(known), room, seed)
        answer = await self._scene.waves.sample(request)
        self._tokens_left -= len(answer.token_ids)
        if room < wanted and not answer.stopped:
            self.limit = "tokens"
        return ids[len(known) :], answer
