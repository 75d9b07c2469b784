"""A running episode: its conversations, its limits, and the answers to its requests."""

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
from quartet.client.types import SampleRequest, Trajectory, seeds
from quartet.environment.episode import POLICY, LimitReached
from quartet.errors import BadRow
from quartet.sampling import MAX_STOP_STRINGS
from quartet_coordinator.chat.models import LocalModel, Model, NoAnswer
from quartet_coordinator.chat.tool_calls import Call, assistant_message
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.environments.conversation import Conversation, Turn
from quartet_coordinator.environments.turn_batcher import TurnBatcher, TurnRequest
from quartet_coordinator.scoring.scorers import Scorers
from quartet_coordinator.settings.agents import EnvironmentConfig

# No tokenizer comes near this, so longer text is over the limit without being tokenised.
_MOST_CHARACTERS_PER_TOKEN = 64
_SURROGATES = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class RolloutContext:
    """The episodes of one batch share these."""

    settings: EnvironmentConfig
    models: Mapping[str, Model]  # These include the policy.
    scorers: Scorers
    batcher: TurnBatcher
    sampling: Sampling
    top_p: float
    held_out: bool
    # It gives an agent the URL and the key of an endpoint, for as long as the episode lasts.
    open_endpoint: Callable[["LiveEpisode", int], Any]


def checked_messages(given: Sequence[Any]) -> list[Message]:
    """Returns valid messages, in which the arguments of tool calls are objects."""
    text = _SURROGATES.sub("\ufffd", json.dumps(given, ensure_ascii=False))
    return list(read_messages(json.loads(text), "messages"))


class LiveEpisode:
    def __init__(self, context: RolloutContext, request: SampleRequest, number: int) -> None:
        self._context, self.request, self.number = context, request, number
        self._seed = request.seeds[number]
        self._turns_left = context.settings.max_turns
        self._tokens_left = context.settings.max_tokens
        self._scored = 0
        self.conversations: dict[tuple[int, int], Conversation] = {}
        self.limit = ""  # This names the last limit that the episode reached.
        self.was_refused = False  # A turn was refused because of a limit.
        self.waiting = 0
        self.http_tasks: set[asyncio.Task[Any]] = set()
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(lambda: [task.cancel() for task in self.http_tasks])
        self.cleanup.enter_context(context.batcher.expecting(self))

    @property
    def start_message(self) -> dict[str, Any]:
        prompt, policy = self.request.prompt, self._context.models[POLICY]
        assert isinstance(policy, LocalModel)
        return {
            "function": prompt.environment,
            "prompt": prompt.text,
            "messages": prompt.messages,
            "tools": prompt.tools,
            "rendered": prompt.rendered,
            "policy": {
                "name": policy.encoder.name,
                "max_tokens": min(policy.max_length, self._context.settings.max_tokens),
                "max_new_tokens": policy.max_new_tokens,
                "temperature": self._context.sampling.temperature,
                "top_p": self._context.top_p,
            },
            "label": json.loads(prompt.label_json),
            "row": json.loads(prompt.row_json or "{}"),
            "held_out": self._context.held_out,
            # A group's episodes get the same seed, since they are compared with each other.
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
            self._context.batcher.notify()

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
        return await self._context.open_endpoint(self, request["agent"])

    async def _score(self, request: Mapping[str, Any]) -> float:
        scorers, prompt, name = self._context.scorers, self.request.prompt, request["name"]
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
        answers = {a.text: a for chat in self.conversations.values() for a in chat.answers}
        sampled = answers.get(response["content"])
        sample = scorers.sample(key, prompt, response["content"], "" if sampled else None)
        sample.step = self._context.sampling.version
        sample.token_ids.extend(sampled.token_ids.tolist() if sampled else [])
        if name:
            reward = await scorers.score_alone(name, sample)
        else:
            (score,) = await scorers.score_samples([sample])
            reward = score.reward if score else None
        if reward is None:
            raise NoAnswer("no scorer applies to the response, or one failed, which the log shows")
        return reward

    def new_conversation(self, agent: int, model: str, tools: Schemas) -> Conversation:
        if model not in self._context.models:
            raise NoAnswer(f"there is no model {model!r:.80}; give it a [[frozen]] table")
        key = agent, sum(owner == agent for owner, _ in self.conversations)
        self.conversations[key] = Conversation(key, self._context.models[model], tools)
        return self.conversations[key]

    def _first_conversation(self, request: Mapping[str, Any], tools: Schemas) -> Conversation:
        chat = self.conversations.get((request["agent"], 0))
        return chat or self.new_conversation(request["agent"], request["model"], tools)

    async def _turn(self, request: Mapping[str, Any]) -> dict[str, Any]:
        chat = self._first_conversation(request, request["tools"])
        async with chat.speaking:
            # The environment may have given up waiting for an answer.
            del chat.turns[request["turn"] :]
            new = checked_messages(request["messages"])
            turn = await self.take_turn(chat, new, request["max_new_tokens"])
        return {"message": turn.message, "calls": list(map(asdict, turn.calls))}

    async def _completion(self, request: Mapping[str, Any]) -> dict[str, Any]:
        chat = self._first_conversation(request, [])
        model, stop = chat.model, request["stop"]
        ids, most = request["token_ids"], request["max_new_tokens"]
        if not isinstance(model, LocalModel):
            raise NoAnswer("a model behind an API takes no token ids")
        if not all(0 <= token < model.encoder.vocab_size for token in ids):
            raise BadRow("a token is outside the vocabulary")
        if most < 1 or len(stop) > MAX_STOP_STRINGS or not all(stop):
            raise BadRow(f"it needs room for a token, and at most {MAX_STOP_STRINGS} stop strings")
        async with chat.speaking:
            del chat.turns[request["turn"] :]
            seed = self._next_seed(chat)
            sampled = await self._generate(chat, model, ids, most, stop, seed)
            answer = sampled[1]
            asked = [{"role": "user", "content": model.encoder.decode(ids)}]
            chat.turns.append(Turn(asked, assistant_message(answer.text, []), [], sampled))
        numbers = {"token_ids": answer.token_ids.tolist(), "logprobs": answer.logprobs.tolist()}
        return {"text": answer.text, "stopped": answer.stopped, **numbers}

    def _next_seed(self, chat: Conversation) -> int:
        """Uses up one of the episode's turns, and returns the seed for that turn."""
        if not self._turns_left:
            raise LimitReached("turns")
        self._turns_left -= 1
        position = (*chat.key, len(chat.turns))
        return seeds(1, self._seed, position)[0] if any(position) else self._seed

    async def take_turn(
        self, chat: Conversation, new: Sequence[Message], limit: Any, stop: Sequence[str] = ()
    ) -> Turn:
        if not new or not (limit is None or (isinstance(limit, int) and limit > 0)):
            raise BadRow("a turn needs a message, and any limit on its tokens must be 1 or more")
        size = sum(len(message["content"]) for message in new)
        if size > _MOST_CHARACTERS_PER_TOKEN * self._tokens_left:
            raise LimitReached("tokens")
        seed, model, sampled = self._next_seed(chat), chat.model, None
        calls: list[Call] = []
        if isinstance(model, LocalModel):
            new_ids = self._new_ids(chat, model, new)
            wanted = min(limit or model.max_new_tokens, model.max_new_tokens)
            sampled = await self._generate(chat, model, new_ids, wanted, stop, seed)
            # As in OpenAI's API, a client does not get its stop string.
            text = min((sampled[1].text.partition(s)[0] for s in stop), default=sampled[1].text)
            if chat.tools:
                before = model.encoder.decode(new_ids[-64:])
                text, calls = model.calls.read(text, before, chat.tools, len(chat.turns))
        else:
            text, calls = await model.answer(
                [*chat.messages, *new], chat.tools, seed=seed >> 32, max_completion_tokens=limit
            )
        chat.turns.append(Turn(new, assistant_message(text, calls), calls, sampled))
        return chat.turns[-1]

    def _new_ids(self, chat: Conversation, model: LocalModel, new: Sequence[Message]) -> list[int]:
        """Returns the ids that come between the chat's last answer and its next one."""
        if chat.tools:
            model.check_tools()
        history = self._history(chat, new)
        if not chat.turns:
            return model.template.opening(history.of(new))
        return model.template.bridge(history, new, int(chat.tokens.ids[-1]))

    def _history(self, chat: Conversation, new: Sequence[Message]) -> chat_messages.Conversation:
        """The policy gets the row's variables, and its tools in a chat on the row's prompt."""
        row, tools = self.request.prompt, chat.tools
        if chat.model is not self._context.models[POLICY]:
            return chat_messages.Conversation(chat.messages, tools)
        first = chat.turns[0].asked if chat.turns else new
        tools = tools or (row.tools if last_question(first) == row.text else ())
        return chat_messages.Conversation(chat.messages, tools, row.variables)

    async def _generate(
        self,
        chat: Conversation,
        model: LocalModel,
        new_ids: Sequence[int],
        wanted: int,
        stop: Sequence[str],
        seed: int,
    ) -> tuple[Ints, Trajectory]:
        known = chat.tokens.ids
        ids = np.concatenate([known, np.array(new_ids, "<i4")])
        room = min(wanted, model.max_length - len(ids), self._tokens_left - len(new_ids))
        if room < 1:
            raise LimitReached("tokens")
        if not len(ids):
            raise BadRow("the chat's first message has no tokens")
        self._tokens_left -= len(new_ids)
        sampling = model.sampling(self._context.sampling)
        sampling = replace(sampling, stop_strings=tuple(stop)) if stop else sampling
        order = (self.request.group, self.number, *chat.key)
        request = TurnRequest(self, order, sampling, ids, len(known), room, seed)
        answer = await self._context.batcher.sample(request)
        self._tokens_left -= len(answer.token_ids)
        if room < wanted and not answer.stopped:
            self.limit = "tokens"
        return ids[len(known) :], answer
