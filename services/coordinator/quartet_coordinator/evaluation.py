"""Held-out data: a method's loss and figures, and the scores of what the policy samples."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from quartet.telemetry.spans import span
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.data.schedule import seeds
from quartet_coordinator.metrics import Metrics, mean_details
from quartet_coordinator.plan import Plan
from quartet_coordinator.player import Player
from quartet_coordinator.student import Student
from quartet_coordinator.types import Attempt, Episode, Prompt
from quartet_coordinator.weight_sync import WeightSync


class Evaluator:
    def __init__(
        self, plan: Plan, player: Player, weights: WeightSync, student: Student | None
    ) -> None:
        self._config, self._dataset = plan.config, plan.dataset
        self._player, self._weights = player, weights
        self._student = None if ALGORITHMS[plan.config.algorithm].samples else student

    def is_due(self, step: int, last: bool) -> bool:
        every = self._config.eval.every
        return bool(self._dataset.held_out) and (last or (every is not None and step % every == 0))

    async def play(self, prompts: Sequence[Prompt], samples: int, version: int) -> list[Episode]:
        """With the same seeds each time, so that only the policy changes the result."""
        config = self._config
        own = config.eval.temperature
        attempts = [
            Attempt(place, prompt, seeds(samples, config.run.seed, "eval", place))
            for place, prompt in enumerate(prompts)
        ]
        temperature = config.rollout.temperature if own == "auto" else own
        await self._weights.publish(version)
        return await self._player.play(attempts, temperature, version)

    def _prompts(self) -> Sequence[Prompt]:
        held_out = self._dataset.held_out
        if not self._student:
            return held_out
        about = self._dataset.store.column("about")[held_out.slots]
        firsts = (
            np.sort(np.unique(about, return_index=True)[1]) if self._config.eval.rewards else ()
        )
        return [prompt for index in firsts if (prompt := held_out[index].prompt)]

    async def evaluate(self, version: int, prefix: str = "eval") -> Metrics:
        if not self._dataset.held_out:
            return {}
        with span("evaluate", policy_version=version):
            metrics = await self._student.measure(self._dataset.held_out) if self._student else {}
            if prompts := self._prompts():
                episodes = await self.play(prompts, self._config.eval.samples_per_prompt, version)
                metrics |= mean_details(episodes)
                metrics["response_length"] = fmean(len(e.trajectory.token_ids) for e in episodes)
                if not self._student:
                    metrics["reward"] = fmean(episode.score.reward for episode in episodes)
        return {f"{prefix}/{name}": value for name, value in metrics.items()}
