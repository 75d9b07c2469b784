"""The training loop."""

from quartet_coordinator.display import Display
from quartet_coordinator.evaluation import Evaluator
from quartet_coordinator.learner import Learner
from quartet_coordinator.metrics import Stopwatch, episode_metrics
from quartet_coordinator.plan import Plan
from quartet_coordinator.player import Player
from quartet_coordinator.run.checkpoints import Progress
from quartet_coordinator.run.journal import Journal
from quartet_coordinator.team import Team
from quartet_coordinator.terminal import printable, say
from quartet_coordinator.types import Episode

_SHOWN_SAMPLES = 4


class Loop:
    def __init__(self, plan: Plan, team: Team, start: Progress) -> None:
        config = self._config = plan.config
        self._plan, self._team, self._start = plan, team, start
        self._steps = plan.steps(start)
        self._position = start.prompts_trained
        self._player = Player(team.replicas, team.scorers, list(plan.dataset.stop_texts))
        self._learner = Learner(config, team.trainers["trainer"], team.trainers.get("critic"))
        self._evaluator = Evaluator(config, plan.dataset.held_out, self._player)
        self._journal = Journal(plan.folder, config.run.logged_samples)
        self._stopwatch = Stopwatch()

    async def run(self) -> None:
        baseline = await self._begin()
        display, clock = Display(self._start.step, self._steps), self._stopwatch
        with display.showing():
            for step in range(self._start.step + 1, self._steps + 1):
                episodes = await self._next_episodes(version=step - 1)
                metrics = episode_metrics(episodes, step - 1) | await self._learner.update(episodes)
                clock.lap("train")
                await self._team.weights.publish(version=step)
                clock.lap("sync")
                if self._evaluator.is_due(step, last=step == self._steps):
                    metrics |= await self._evaluator.evaluate(version=step)
                    clock.lap("eval")
                metrics |= clock.take() | (baseline if step == 1 else {})
                self._journal.record(step, metrics, episodes)
                display.step(step, metrics)
                del episodes
                clock.lap("record")
                if step % self._config.train.checkpoint_every == 0 or step == self._steps:
                    await self._checkpoint(step)
                    clock.lap("checkpoint")
        await self._finish()

    async def _begin(self) -> dict[str, float]:
        """Bring every service to the starting point. Returns the evaluation before training."""
        step = self._start.step
        if step:
            await self._plan.checkpoints.restore(step, self._team.trainers)
        self._journal.rewind(self._start.journal_sizes)
        await self._team.weights.publish(step)
        baseline = {} if step else await self._evaluator.evaluate(0, "eval/before")
        if baseline:
            say(f"held-out reward before training: {baseline['eval/before/reward']:.3f}")
        self._stopwatch = Stopwatch()
        return baseline

    async def _next_episodes(self, version: int) -> list[Episode]:
        attempts = self._plan.schedule.take(self._position)
        self._position += len(attempts)
        temperature = self._config.rollout.temperature
        return await self._player.play(
            attempts, temperature, version, self._team.reference, self._stopwatch
        )

    async def _checkpoint(self, step: int, *, exported: bool = False) -> None:
        progress = Progress(
            step=step,
            prompts_trained=self._position,
            data_fingerprint=self._start.data_fingerprint,
            journal_sizes=self._journal.sync(),
            exported=exported,
        )
        await self._plan.checkpoints.save(progress, self._team.trainers)

    async def _finish(self) -> None:
        with self._plan.folder.replacing_model() as folder:
            await self._team.trainers["trainer"].export(folder)
        await self._checkpoint(self._steps, exported=True)

        before = self._journal.first_samples(_SHOWN_SAMPLES)
        first = {attempt.prompt.id: attempt.prompt for attempt in self._plan.schedule.take(0)}
        before = [row for row in before if row["prompt_id"] in first]
        after = await self._evaluator.play(
            [first[row["prompt_id"]] for row in before], 1, self._steps
        )
        for row, episode in zip(before, after, strict=True):
            say(f"\nprompt         {_excerpt(episode.prompt.text)}")
            say(f"before {row['reward']:6.2f}  {_excerpt(row['response'])}")
            say(f"after  {episode.score.reward:6.2f}  {_excerpt(episode.trajectory.text)}")


def _excerpt(text: str) -> str:
    return printable(text if len(text) <= 200 else f"{text[:200]}...")
