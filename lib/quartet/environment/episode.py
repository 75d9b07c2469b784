"""What an environment is written against. Tokens and models stay with the coordinator."""

import asyncio
import math
import os
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from quartet.environment.tools import Tool, answer_call

Message = Mapping[str, Any]
# Such a function sends the coordinator a request, given the request's kind and its fields.
Ask = Callable[..., Awaitable[Any]]
POLICY = "policy"


def loopback_without_proxy() -> dict[str, str]:
    """Returns the variables that keep HTTP clients from sending loopback requests to a proxy."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        return {}
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    hosts = dict.fromkeys([*filter(None, given.split(",")), "localhost", "127.0.0.1", "::1"])
    return dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if given == "*" else ",".join(hosts))


class LimitReached(Exception):
    """The episode has used up its `turns` or its `tokens`. Uncaught, it ends the episode."""


def _finite(value: object, what: str) -> float:
    if not (isinstance(value, SupportsFloat) and math.isfinite(value)):
        raise TypeError(f"{what} must be a finite number, not {value!r:.80}")
    return float(value)


@dataclass(frozen=True)
class Completion:
    text: str  # without any end token
    token_ids: list[int]
    logprobs: list[float]
    stopped: bool  # It is False if the completion reached its token limit.


@dataclass(frozen=True)
class Policy:
    """Holds the run's settings for the model that is trained."""

    name: str
    max_tokens: int  # in a chat
    max_new_tokens: int
    temperature: float
    top_p: float


class _Agent:
    def __init__(self, number: int, role: str | None, *, train: bool) -> None:
        self.role = str(role or ("agent" if number == 0 else f"agent-{number + 1}"))
        self.reward: float | None = None
        self._number, self.train = number, train
        self._turn_rewards: list[float | None] = []

    def _outcome(self) -> dict[str, Any]:
        reward = None if self.reward is None else _finite(self.reward, f"{self.role}'s reward")
        turns = self._turn_rewards if isinstance(self, Chat) else None
        return {"role": self.role, "train": self.train, "reward": reward, "turn_rewards": turns}


class Endpoint(_Agent):
    """Offers the policy behind OpenAI's chat completions API, for this episode only."""

    base_url: str
    api_key: str

    @property
    def environ(self) -> dict[str, str]:
        """Returns the environment variables for a program that makes its own OpenAI client."""
        address = {"OPENAI_BASE_URL": self.base_url, "OPENAI_API_KEY": self.api_key}
        return address | loopback_without_proxy()


class Chat(_Agent):
    """Holds one agent's conversation. If the policy speaks in it, it becomes one trajectory."""

    def __init__(
        self,
        episode: "Episode",
        number: int,
        role: str | None,
        model: str,
        system: str | None,
        tools: Sequence[Tool | Callable[..., Any]],
        *,
        train: bool,
    ) -> None:
        super().__init__(number, role, train=train)
        self.messages: list[Message] = []
        self._episode, self._model, self._system = episode, model, system
        self._tools = {tool.name: tool for tool in map(Tool.of, tools)}
        self._turn = asyncio.Lock()

    async def send(
        self, message: str | Sequence[Message], *, max_new_tokens: int | None = None
    ) -> str:
        """Adds a user turn or messages, runs any tools that are called, and returns the answer."""
        if not isinstance(message, str | list | tuple):
            raise TypeError(f"send takes text or a list of messages, not {message!r:.80}")
        async with self._turn:
            new = self._opened(message) if not self.messages else _as_messages(message)
            while True:
                reply = await self._episode._ask(
                    "turn",
                    agent=self._number,
                    turn=len(self._turn_rewards),
                    model=self._model,
                    messages=new,
                    tools=[tool.schema for tool in self._tools.values()],
                    max_new_tokens=max_new_tokens,
                )
                self.messages += [*new, reply["message"]]
                self._turn_rewards.append(None)
                if not (calls := reply["calls"]):
                    return str(reply["message"]["content"])
                new = await asyncio.gather(*(answer_call(call, self._tools) for call in calls))

    async def complete(
        self, token_ids: Sequence[int], *, max_new_tokens: int, stop: Sequence[str] = ()
    ) -> Completion:
        """Appends the tokens with no chat template, and samples. Use it in place of `send`."""
        async with self._turn:
            reply = await self._episode._ask(
                "completion",
                agent=self._number,
                turn=len(self._turn_rewards),
                model=self._model,
                token_ids=list(map(int, token_ids)),
                max_new_tokens=int(max_new_tokens),
                stop=list(map(str, stop)),
            )
            self._turn_rewards.append(None)
            return Completion(**reply)

    def _opened(self, message: str | Sequence[Message]) -> list[Message]:
        """Returns the first messages. The row's prompt brings the row's earlier turns with it."""
        is_prompt = message == self._episode.prompt
        messages = _as_messages(self._episode.messages if is_prompt else message)
        if self._system is None:
            return messages
        others = [turn for turn in messages if turn["role"] != "system"]
        return [{"role": "system", "content": self._system}, *others]

    def reward_turn(self, reward: float) -> None:
        """Credits the latest answer and those before it, but none that follow."""
        if not self._turn_rewards:
            raise RuntimeError("reward_turn comes after the answer that it is for")
        self._turn_rewards[-1] = (self._turn_rewards[-1] or 0) + _finite(reward, "a turn's reward")


def _as_messages(message: str | Sequence[Message]) -> list[Message]:
    return [{"role": "user", "content": message}] if isinstance(message, str) else list(message)


class Episode:
    """Represents one run of the environment on a row of the data."""

    def __init__(self, start: Mapping[str, Any], ask: Ask) -> None:
        self.prompt: str = start["prompt"]  # For a conversation, this is the last user turn.
        self.messages: list[Message] = start["messages"] or _as_messages(self.prompt)
        self.tools: list[Mapping[str, Any]] = start["tools"]  # the schemas that the row has
        self.rendered: str = start["rendered"]  # as the policy would see it
        self.policy = Policy(**start["policy"])
        self.label: Any = start["label"]
        self.row: dict[str, Any] = start["row"]  # all its columns
        self.held_out: bool = start["held_out"]
        self.random = random.Random(start["seed"])  # A group's episodes share the seed.
        self._ask = ask
        self._agents: list[_Agent] = []
        self._logged: dict[str, float] = {}
        self._records: list[Mapping[str, Any]] = []

    def chat(
        self,
        role: str | None = None,
        *,
        model: str = POLICY,
        system: str | None = None,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        train: bool = True,
    ) -> Chat:
        """Adds an agent, which is compared with those of its `role` in the row's other episodes."""
        chat = Chat(self, len(self._agents), role, model, system, tools, train=train)
        self._agents.append(chat)
        return chat

    async def endpoint(self, role: str | None = None, *, train: bool = True) -> Endpoint:
        """Adds an agent whose conversations go through an OpenAI client."""
        self._agents.append(endpoint := Endpoint(len(self._agents), role, train=train))
        endpoint.base_url, endpoint.api_key = await self._ask("endpoint", agent=endpoint._number)
        return endpoint

    async def score(
        self, response: str, *, prompt: str | None = None, name: str | None = None
    ) -> float:
        """Returns the weighted sum of the run's `[[rewards]]`, or the score of the named one."""
        return float(await self._ask("score", response=response, prompt=prompt, name=name))

    def log(self, **metrics: float) -> None:
        """Records values whose means over the episodes go into the run's metrics."""
        self._logged |= {name: _finite(value, name) for name, value in metrics.items()}

    def write(self, record: Mapping[str, Any]) -> None:
        """Adds a line to the run's `records.jsonl`, unless this episode fails or is held out."""
        self._records.append(dict(record))

    def _outcome(self) -> dict[str, Any]:
        agents = [agent._outcome() for agent in self._agents]
        return {"agents": agents, "logged": self._logged, "records": self._records}
