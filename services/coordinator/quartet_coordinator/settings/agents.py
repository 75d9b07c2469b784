"""The settings for episodes of several turns, and for the models that take part in them."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from quartet.environment.episode import POLICY
from quartet_coordinator.settings.section import (
    Auto,
    Count,
    Fraction,
    Positive,
    Section,
    TemperatureOrGreedy,
    Text,
)


def environment_title(reference: str) -> str:
    """Its name in the metrics: the function's or, if that is `play`, the file's."""
    file, _, name = reference.rpartition(":")
    return Path(file).stem if name == "play" else name or "single-turn"


class EnvironmentConfig(Section):
    """[Agents](agents.md) shows how to write one."""

    function: Text | None = None
    """`FILE.py:NAME` of an async function that plays an episode. By default, one scored turn."""
    max_turns: Count = 32
    """The most answers in an episode, from all its agents together."""
    max_tokens: Annotated[int, Field(ge=2, lt=2**31)] = 8192
    """The most tokens in all its chats together, prompts and tool output included."""
    limit_reward: float = 0.0
    """For an agent that has no reward when one of those limits ends the episode."""
    timeout: Positive = 300.0
    """Seconds that an episode may take, without its waits for models and scorers."""
    max_failure_share: Fraction = 0.5
    """The run stops if it loses more than this share of a batch of episodes."""
    turn_discount: Fraction = 1.0
    """For an answer, the weight of the next turn's reward; and so on from turn to turn."""
    workers: Annotated[int, Field(ge=1, le=256)] | Auto = "auto"
    """Processes that play episodes. `auto` is one for every four cores, and at most 8."""
    response_template: Text | None = None
    """A JSON file in transformers' format, if the policy's tool calls have a form of their own."""


class FrozenConfig(Section):
    """Models that are not trained: further agents, and judges."""

    name: Text
    """What an environment or a `judge` calls it."""
    model: Text
    """A hub id or a folder, for each rollout replica to load. With `url`, the name it has there."""
    url: Text | None = None
    """The base of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    token_env: Text | None = None
    """The environment variable with that API's key."""
    ca_file: Text | None = None
    """The authority that signed that server's certificate. By default, the system's."""
    plaintext: bool = False
    """Call it without TLS, although it is not on loopback."""
    timeout: Positive = 600.0
    """Seconds to wait for one of its answers."""
    temperature: TemperatureOrGreedy = 1.0
    """As an agent. A judge takes the likeliest token, if its API allows that."""
    max_new_tokens: Count = 512
    """The most tokens in an answer."""
    max_reasoning_tokens: Annotated[int, Field(ge=0, lt=2**30)] = 8192
    """So many more are given to a judge that reasons before it answers."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for its chat template, such as `enable_thinking`. With `url`, they are sent in
    the field of that name, which vLLM and SGLang read.
    """
    extra_body: dict[str, Any] = {}
    """Further fields for each request to `url`, such as `reasoning_effort`."""
    max_length: Annotated[int, Field(ge=2, lt=2**31)] = 8192
    """On a replica, the most tokens in a conversation, if its context allows so many."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name == POLICY:
            raise ValueError(f"{POLICY} is the name of the model that is trained")
        if not self.url and (self.token_env or self.ca_file or self.plaintext):
            raise ValueError("token_env, ca_file and plaintext are for a url")
        if self.extra_body and not self.url:
            raise ValueError("extra_body is for a url")
        if fixed := sorted(self.extra_body.keys() & {"model", "messages", "tools", "stream", "n"}):
            raise ValueError(f"extra_body cannot set {', '.join(fixed)}")
        try:
            json.dumps([self.extra_body, self.chat_template_kwargs], allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("extra_body and chat_template_kwargs take only JSON values") from None
        return self
