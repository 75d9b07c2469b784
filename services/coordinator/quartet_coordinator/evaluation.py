"""The rewards on held-out prompts."""

from collections.abc import Sequence
from statistics import fmean

from quartet.telemetry.spans import span
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.metrics import Metrics, mean_details
from quartet_coordinator.player import Player
from quartet_coordinator.types import Attempt, Episode, Prompt


class Evaluator:
    def __init__(self, config: Config, prompts: Sequence[Prompt], player: Player) -> None:
        self._config = config
        self._prompts = prompts
        self._player = player

    def is_due(self, step: int, last: bool) -> bool:
        every = self._config.eval.every
        return bool(self._prompts) and (last or (every is not None and step % every == 0))

    async def play(self, prompts: Sequence[Prompt], samples: int, version: int) -> list[Episode]:
        """With the same seeds each time, so that only the policy changes the result."""
        config = self._config
        own = config.eval.temperature
        attempts = [
            Attempt(place, prompt, seeds(samples, config.run.seed, "eval", place))
            for place, prompt in enumerate(prompts)
        ]
        temperature = config.rollout.temperature if own == "auto" else own
        return await self._player.play(attempts, temperature, version)

    async def evaluate(self, version: int, prefix: str = "eval") -> Metrics:
        if not self._prompts:
            return {}
        with span("evaluate", policy_version=version):
            episodes = await self.play(self._prompts, self._config.eval.samples_per_prompt, version)
        return {
            **{f"{prefix}/{name}": value for name, value in mean_details(episodes).items()},
            f"{prefix}/reward": fmean(episode.score.reward for episode in episodes),
        }
