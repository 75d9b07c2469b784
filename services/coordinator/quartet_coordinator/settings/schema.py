"""A config, from which docs/config.md is generated."""

from collections.abc import Mapping
from datetime import datetime
from typing import Self

from pydantic import PrivateAttr

from quartet.caller.references import is_in_caller
from quartet_coordinator.settings.agents import EnvironmentConfig, FrozenConfig
from quartet_coordinator.settings.data import DataConfig, DatasetConfig
from quartet_coordinator.settings.deployment import (
    GpusConfig,
    PlacementConfig,
    RayConfig,
    ServicesConfig,
    WeightsConfig,
)
from quartet_coordinator.settings.model import ModelConfig, TokenPlan
from quartet_coordinator.settings.rewards import RewardConfig, ShapingConfig
from quartet_coordinator.settings.run import RunConfig
from quartet_coordinator.settings.section import (
    Auto,
    Count,
    Section,
    TemperatureOrGreedy,
    Text,
)
from quartet_coordinator.settings.steps import RolloutConfig, TrainConfig
from quartet_coordinator.settings.watching import AlertsConfig, SuiteConfig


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
    def functions(self) -> list[str]:
        """Returns the references to all the user's functions."""
        scoring = (reward.function for reward in self.scorers)
        given = [self.train.estimator, self.train.loss, *self.environments, *scoring]
        return list(filter(None, given))

    @property
    def function_files(self) -> list[str]:
        return [reference for reference in self.functions if not is_in_caller(reference)]

    @property
    def colocated_models(self) -> list[FrozenConfig]:
        """Returns the frozen models that the rollout replicas load."""
        return [model for model in self.frozen if not model.url]
