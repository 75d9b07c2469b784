"""The settings for scorers, and for what becomes of their scores."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from quartet.caller.references import is_in_caller
from quartet.graders.rules import Rule
from quartet_coordinator.settings.section import Amount, Auto, Fraction, Positive, Section, Text


class RewardConfig(Section):
    """Each table is one scorer, and the reward is the weighted sum of their scores.

    A scorer is a `model`, `function`, `rule`, `judge`, `address` or `url`.
    """

    model: Text | None = None
    """A classifier or reward model: a hub id or a folder."""
    label: Text | None = None
    """The class or head of `model` that gives the score. By default, the model's only output."""
    function: Text | None = None
    """`FILE.py:NAME` of a [function](rewards.md#a-function) in Quartet's, TRL's or verl's form."""
    rule: Rule | None = None
    """A built-in check against the row's label."""
    judge: Text | None = None
    """The name of a `[[frozen]]` model, which grades each response by the `rubric`."""
    rubric: Text | None = None
    """The criteria by which the judge grades."""
    scale: Annotated[list[int], Field(min_length=2, max_length=2)] = [1, 10]
    """The judge's lowest and highest grade, which become scores of 0 and 1."""
    address: Text | None = None
    """`HOST:PORT` of your own gRPC `ScoringService`."""
    url: Text | None = None
    """Your own HTTP service, which speaks OpenRLHF's reward protocol."""
    token_env: Text | None = None
    """The environment variable whose value is sent to that service as a bearer token."""
    ca_file: Text | None = None
    """The certificate authority that signed the service's certificate. By default, the system's."""
    certs: Text | None = None
    """If `address` is a `quartet serve reward`, its QUARTET_CERTS folder, for TLS and the token."""
    plaintext: bool = False
    """Call the service without TLS, although it is not on loopback."""
    columns: list[Text] | None = None
    """The columns of the row that are sent to that service. By default all."""
    name: Text | None = None
    """The scorer's name in the metrics. By default that of its model, function, rule or judge."""
    weight: float = 1.0
    """The factor on this scorer's score in the reward."""
    timeout: Positive = 600.0
    """Seconds for one call of a function or a `url`. For a model or your own gRPC server, a call
    has a group, or up to 64 samples.
    """
    workers: Annotated[int, Field(ge=1, le=256)] | Auto = "auto"
    """The most processes that run a `function`. `auto` depends on its CPU time and memory use."""
    on_failure: Literal["auto", "stop", "drop"] = "auto"
    """Whether a failure stops the run or drops the episode. `auto` drops for `math` and judges."""

    @property
    def is_custom(self) -> bool:
        return bool(self.address or self.url)

    @property
    def needs_reward_service(self) -> bool:
        return not (self.is_custom or self.judge or is_in_caller(self.function))

    @property
    def drops(self) -> bool:
        by_text = self.rule == "math" or bool(self.judge)
        return self.on_failure == "drop" or (self.on_failure == "auto" and by_text)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [self.model, self.function, self.rule, self.judge, self.address, self.url]
        if sum(map(bool, kinds)) != 1:
            raise ValueError("give exactly one of model, function, rule, judge, address and url")
        if bool(self.judge) != bool(self.rubric):
            raise ValueError("a judge and a rubric need each other")
        if not 0 <= self.scale[0] < self.scale[1]:
            raise ValueError("scale must go from low to high, and not below 0")
        if not self.is_custom and (self.token_env or self.ca_file or self.plaintext):
            raise ValueError("token_env, ca_file and plaintext are for an address or a url")
        if self.columns is not None and not self.is_custom:
            raise ValueError("columns is for an address or a url")
        if self.certs and not self.address:
            raise ValueError("certs is for an address")
        if sum(map(bool, (self.ca_file, self.certs, self.plaintext))) > 1:
            raise ValueError("give only one of ca_file, certs and plaintext")
        if self.workers != "auto" and not self.function:
            raise ValueError("workers is for a function")
        if self.label and not self.model:
            raise ValueError(
                "label names a class of a model; a row's label comes from data.label_key"
            )
        return self

    @property
    def title(self) -> str:
        source = Path(self.model).name if self.model else self.function or self.rule or self.judge
        return self.name or (source or "service").rpartition(":")[2]


class ShapingConfig(Section):
    """These settings change an episode's reward before advantages are computed, in this order."""

    overlong_share: Fraction = 0.0
    """Over this last share of `max_new_tokens`, a penalty grows from 0 to `overlong_penalty`."""
    overlong_penalty: Amount = 1.0
    """The amount subtracted from the reward of a response that uses all of `max_new_tokens`."""
    unfinished_scale: Fraction = 1.0
    """Multiplies the reward of a response that reached the limit without stopping."""
    unfinished_reward: float | None = None
    """Replaces the reward of a response that reached the limit without stopping."""
    normalize: bool = False
    """Standardise rewards by the running mean and standard deviation over the whole run."""
    whiten: bool = False
    """Scale the step's rewards to a standard deviation of 1, keeping their mean."""
    clip: Positive | None = None
    """Clip the reward to between minus and plus this value."""
    advantage_clip: Positive | None = None
    """Clip the reward to between minus and plus this value, after any group baseline."""
