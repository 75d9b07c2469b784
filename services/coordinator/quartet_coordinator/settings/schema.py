"""A config, from which docs/config.md is generated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr

from quartet_coordinator.settings.agents import EnvironmentConfig, FrozenConfig
from quartet_coordinator.settings.data import DataConfig, DatasetConfig
from quartet_coordinator.settings.deployment import (
    GpusConfig,
    PlacementConfig,
    RayConfig,
    ServicesConfig,
    WeightsConfig,
)
from quartet_coordinator.settings.rewards import RewardConfig, ShapingConfig
from quartet_coordinator.settings.section import (
    Auto,
    Count,
    Positive,
    Section,
    TemperatureOrGreedy,
    Text,
)
from quartet_coordinator.settings.steps import RolloutConfig, TrainConfig
from quartet_coordinator.settings.watching import AlertsConfig, SuiteConfig


def _distinct_tokens(tokens: list[str]) -> list[str]:
    if len(set(tokens)) < len(tokens) or any(token != token.strip() for token in tokens):
        raise ValueError("each token should come once, with no space around it")
    return tokens


@dataclass(frozen=True)
class TokenPlan:
    """Holds the token ids that `model.special_tokens` and `model.lora_tokens` resolve to."""

    new: list[int] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)  # those whose rows an adapter trains
    unchecked: str = ""  # why the model could not be searched for untrained tokens


class RunConfig(Section):
    dir: Text
    """The run folder. By default `runs/` and the config file's name, under the current folder."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The seed for the order of the prompts and for all sampling."""
    logged_samples: Annotated[int, Field(ge=0)] = 1024
    """The most episodes of a step that go into `samples.jsonl`."""
    priority: Annotated[int, Field(ge=1, le=100)] = 10
    """The run's weight at a shared reward service, and its priority in other services' queues."""
    log_to: list[Literal["tensorboard", "wandb"]] = []
    """Trackers that also get the metrics. Each needs Quartet's extra of the same name."""


class ModelConfig(Section):
    name: Text
    """The model to start from: a folder, or a hub id, which may end in `@REVISION`."""
    reference: Text | None = None
    """The reference model, if it is not the starting model. It needs the policy's tokenizer."""
    critic: Text | None = None
    """The critic's starting point, such as a reward model with the policy's tokenizer."""
    teacher: Text | None = None
    """The model to imitate, for `distill` and `on-policy-distill`. It needs the same tokenizer."""
    raw_scores: bool = False
    """Use reward models' and the critic's outputs without the offset and scale stored with them."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of all the run's models. `auto` is bfloat16 on a GPU and float32 on a CPU.
    [GPUs without bfloat16](large-models.md#precision) get float16 or float32.
    """
    special_tokens: Annotated[list[Text], AfterValidator(_distinct_tokens)] = []
    """[Tokens to add](tokens.md) to the tokenizer and the model, such as a chat template's."""
    lora_rank: Annotated[int, Field(ge=1, le=512)] | None = None
    """Train a LoRA adapter of this rank, and keep the model's weights frozen."""
    lora_alpha: Positive = 16.0
    """The adapter's output is scaled by `lora_alpha` / `lora_rank`."""
    lora_targets: list[Text] = []
    """The linear layers to adapt, such as `q_proj`. By default all but experts and routers."""
    lora_tokens: list[Text] | Auto = "auto"
    """Tokens whose embedding and output rows the adapter trains too, besides any that are added.
    `auto` is the chat and stop tokens that [the model never learned](tokens.md).
    """
    four_bit: bool = False
    """Keep the frozen weights in 4 bits (QLoRA). It needs `lora_rank`."""
    freeze_vision: bool = False
    """With `data.images_key`, do not train the vision tower and its projector. LoRA never does."""
    save: Literal["merged", "adapter"] = "merged"
    """With `lora_rank`, whether `model/` holds the merged model or only the adapter."""


class EvalConfig(Section):
    """Held-out data and suites are evaluated before training and after the last step."""

    rewards: list[RewardConfig] = []
    suites: list[SuiteConfig] = []
    best: Text = "auto"
    """The metric that picks the best checkpoint, named without `eval/`; or `none`. `auto` is the
    first that exists of: a suite's, an `[[eval.rewards]]` scorer's, `reward` and `loss`.
    """
    every: Count | None = None
    """Also evaluate at this interval, in steps."""
    samples_per_prompt: Count = 1
    """The number of responses to each held-out prompt."""
    temperature: TemperatureOrGreedy | Auto = "auto"
    """The temperature for held-out prompts. 0 is greedy. `auto` is `rollout.temperature`."""


class Config(Section):
    algorithm: str = "grpo"
    """The training method. It sets the defaults of some other settings."""
    run: RunConfig
    model: ModelConfig
    data: DataConfig
    rewards: list[RewardConfig] = []
    environment: EnvironmentConfig = EnvironmentConfig()
    frozen: list[FrozenConfig] = []
    shaping: ShapingConfig = ShapingConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    alerts: AlertsConfig = AlertsConfig()
    weights: WeightsConfig = WeightsConfig()
    services: ServicesConfig = ServicesConfig()
    placement: PlacementConfig = PlacementConfig()
    gpus: GpusConfig = GpusConfig()
    ray: RayConfig = RayConfig()

    _template_date: datetime | None = PrivateAttr(None)
    _tokens: TokenPlan = PrivateAttr(TokenPlan())

    def changed(self, **tables: Mapping[str, object]) -> Self:
        """Returns a copy with other values for some keys of these tables. It checks none."""
        new = {name: getattr(self, name).model_copy(update=keys) for name, keys in tables.items()}
        return self.model_copy(update=new)

    @property
    def template_date(self) -> datetime | None:
        """Returns the date that chat templates get as today's: when the run or job began."""
        return self._template_date

    def dated(self, date: datetime) -> Self:
        other = self.model_copy()
        other._template_date = date
        return other

    @property
    def tokens(self) -> TokenPlan:
        return self._tokens

    def with_tokens(self, tokens: TokenPlan) -> Self:
        other = self.model_copy()
        other._tokens = tokens
        return other

    @property
    def eval_temperature(self) -> float:
        temperature = self.eval.temperature
        return self.rollout.temperature if temperature == "auto" else temperature

    @property
    def scorers(self) -> list[RewardConfig]:
        """Returns the scorers for training, and then those that only evaluate."""
        return [*self.rewards, *self.eval.rewards]

    def environment_of(self, source: DatasetConfig) -> str:
        """Returns a data set's environment, or an empty string for a single scored turn."""
        return source.environment or self.environment.function or ""

    @property
    def environments(self) -> list[str]:
        """Returns every data set's environment, or an empty list if none has one."""
        used = (source for source in self.data.sources if source.train or source.eval)
        references = list(dict.fromkeys(map(self.environment_of, used)))
        return references if any(references) else []

    @property
    def colocated_models(self) -> list[FrozenConfig]:
        """Returns the frozen models that the rollout replicas load."""
        return [model for model in self.frozen if not model.url]
