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
    """Returns an environment's name in metrics: its function's, or for `play` its file's."""
    file, _, name = reference.rpartition(":")
    return Path(file).stem if name == "play" else name or "single-turn"


class EnvironmentConfig(Section):
    """[Agents](agents.md) shows how to write an environment."""

    function: Text | None = None
    """`FILE.py:NAME` of an async function that runs an episode. By default, one scored turn."""
    max_turns: Count = 32
    """The most answers in an episode, from all its agents together."""
    max_tokens: Annotated[int, Field(ge=2, lt=2**31)] = 8192
    """The most tokens in all of an episode's chats together, prompts and tool output included."""
    limit_reward: float = 0.0
    """The reward of an agent that has none when `max_turns` or `max_tokens` ends the episode."""
    timeout: Positive = 300.0
    """Seconds that an episode may take, not counting its waits for models and scorers."""
    max_failure_share: Fraction = 0.5
    """The run stops if more than this share of a batch's episodes fail."""
    turn_discount: Fraction = 1.0
    """The discount factor per turn, by which later turns' rewards count towards an answer."""
    workers: Annotated[int, Field(ge=1, le=256)] | Auto = "auto"
    """Processes that run episodes. `auto` is one for every four cores, and at most 8."""
    response_template: Text | None = None
    """A JSON file in transformers' format that says how to parse the policy's tool calls."""


class FrozenConfig(Section):
    """These models are not trained. They act as further agents, or as judges."""

    name: Text
    """The name by which an environment or a `judge` setting refers to this model."""
    model: Text
    """A hub id or a folder, for each rollout replica to load. With `url`, the API's model name."""
    url: Text | None = None
    """The base of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    token_env: Text | None = None
    """The environment variable with that API's key."""
    ca_file: Text | None = None
    """The certificate authority that signed the API's certificate. By default, the system's."""
    plaintext: bool = False
    """Call the API without TLS, although it is not on loopback."""
    timeout: Positive = 600.0
    """Seconds to wait for one answer from this model."""
    temperature: TemperatureOrGreedy = 1.0
    """Its sampling temperature as an agent. A judge decodes greedily, if its API allows that."""
    max_new_tokens: Count = 512
    """The most tokens in an answer."""
    max_reasoning_tokens: Annotated[int, Field(ge=0, lt=2**30)] = 8192
    """The extra tokens that a judge gets if it reasons before it answers."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for its chat template, such as `enable_thinking`. With `url`, they are sent in
    the field of that name, which vLLM and SGLang read.
    """
    extra_body: dict[str, Any] = {}
    """Further fields for each request to `url`, such as `reasoning_effort`."""
    max_length: Annotated[int, Field(ge=2, lt=2**31)] = 8192
    """Without `url`, the most tokens in a conversation. The model's context also limits it."""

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
