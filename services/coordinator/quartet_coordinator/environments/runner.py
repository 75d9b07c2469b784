"""Playing rows in their environments, and turning each of the policy's chats into an episode."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from quartet.client.rollout import Sampling
from quartet.client.sampler import Sampler
from quartet.client.types import SampleRequest
from quartet.concurrency import task_group, together
from quartet.environment.episode import POLICY
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.chat.models import LocalModel, Model
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.environments.conversation import Conversation
from quartet_coordinator.environments.episode import LiveEpisode, RolloutContext
from quartet_coordinator.environments.openai_server import Endpoints
from quartet_coordinator.environments.turn_batcher import TurnBatcher
from quartet_coordinator.environments.workers import Interrupted, Lost, Workers
from quartet_coordinator.scoring.scorers import Scorers
from quartet_coordinator.settings.agents import environment_title
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.types import Dialogue, Rollout, Score

log = logging.getLogger(__name__)

_MOST_TRIES = 32


@dataclass
class EpisodeStats:
    """How episodes ended."""

    counts: Counter[str] = field(default_factory=Counter)
    last_cause: str = ""
    records: dict[tuple[int, int], list[Any]] = field(default_factory=dict)  # by group and number


@dataclass(frozen=True)
class _Part:
    """A chat that is to be trained on. Without a reward, it takes the scorers'."""

    live: LiveEpisode
    chat: Conversation
    dialogue: Dialogue
    reward: float | None
    logged: Mapping[str, float]


class EnvironmentRunner:
    def __init__(
        self, config: Config, folder: RunFolder, models: Mapping[str, Model], sampler: Sampler
    ) -> None:
        self._config, self._settings = config, config.environment
        self._models, self._sampler = models, sampler
        self._workers = Workers(config.environments, config.environment, folder.logs)
        self._endpoints = Endpoints()

    async def start(self) -> None:
        await self._workers.start()

    async def close(self) -> None:
        self._workers.stop()
        await self._endpoints.close()

    @contextlib.asynccontextmanager
    async def scene(
        self, sampling: Sampling, scorers: Scorers, *, held_out: bool
    ) -> AsyncIterator[RolloutContext]:
        waves, opener = TurnBatcher(self._sampler), self._endpoints.open
        top_p = self._config.rollout.top_p
        async with task_group() as tasks:
            running = tasks.create_task(waves.run())
            yield RolloutContext(
                self._settings, self._models, scorers, waves, sampling, held_out, opener, top_p
            )
            running.cancel()

    async def play(
        self, scene: RolloutContext, attempt: SampleRequest, scorers: Scorers, tally: EpisodeStats
    ) -> list[Rollout]:
        """Those of a group that were not lost, by role and seed."""

        async def one(number: int) -> list[_Part]:
            try:
                live, outcome = await self._perform(scene, attempt, number)
                parts = list(self._parts(live, outcome))
            except Lost as loss:
                title = environment_title(attempt.prompt.environment)
                log.warning("%s lost an episode of line %d:\n%s", title, attempt.prompt.id, loss)
                tally.counts[loss.kind] += 1
                tally.last_cause = f"{title}: {str(loss).strip().splitlines()[-1]:.300}"
                return []
            if limit := outcome["limit"] or live.limit:
                tally.counts[f"at_limit/{limit}"] += 1
            # As when the other player ends a game with its first move.
            tally.counts["empty"] += not parts
            tally.records[attempt.group, number] = outcome["records"]
            return parts

        played = await together(map(one, range(len(attempt.seeds))))
        episodes = await self._scored([part for parts in played for part in parts], scorers, scene)
        return sorted(episodes, key=lambda episode: episode.advantage_group)

    async def _perform(
        self, scene: RolloutContext, attempt: SampleRequest, number: int
    ) -> tuple[LiveEpisode, dict[str, Any]]:
        """Again from its start, if its worker ends through no fault of its own."""
        gate: asyncio.Semaphore | None = None
        crashes = 0
        for _ in range(_MOST_TRIES):
            async with gate or contextlib.nullcontext():
                worker = await self._workers.at(attempt.group * len(attempt.seeds) + number)
                live = LiveEpisode(scene, attempt, number)
                try:
                    with live.ending:
                        return live, await worker.play(live)
                except Interrupted as interruption:
                    gate, cause = interruption.gate or gate, str(interruption)
                    if (crashes := crashes + interruption.alone) == 2:
                        break
        raise Lost("failed", cause)

    def _parts(self, live: LiveEpisode, outcome: Mapping[str, Any]) -> Iterator[_Part]:
        title = environment_title(live.request.prompt.environment)
        for (number, _), chat in sorted(live.conversations.items()):
            agent = outcome["agents"][number]
            given = agent["turn_rewards"]
            # A copy, since a request to its endpoint may still be under way.
            chat = replace(chat, turns=chat.turns[: None if given is None else len(given)])
            if not (chat.turns and agent["train"] and chat.model is self._models[POLICY]):
                continue
            given, reward = given or [None] * len(chat.turns), agent["reward"]
            if reward is None and (outcome["limit"] or live.was_refused):
                reward = self._settings.limit_reward
            elif reward is None and not self._config.rewards:
                if set(given) == {None} and not ALGORITHMS[self._config.algorithm].has_teacher:
                    raise Lost("failed", f"{agent['role']} got no reward; set one, or [[rewards]]")
                reward = 0.0
            dialogue = Dialogue(
                live.number,
                title,
                agent["role"],
                chat.tokens,
                [len(answer.token_ids) for answer in chat.answers],
                [own or 0.0 for own in given],
                chat.messages,
                outcome["limit"] or live.limit,
            )
            yield _Part(live, chat, dialogue, reward, outcome["logged"])

    async def _scored(
        self, parts: Sequence[_Part], scorers: Scorers, scene: RolloutContext
    ) -> list[Rollout]:
        """An episode counts only if all its chats have a reward."""
        watched = scene.held_out and bool(self._config.eval.rewards)
        asked = [index for index, part in enumerate(parts) if watched or part.reward is None]
        samples = [self._sample(parts[index], scorers) for index in asked]
        found = dict(zip(asked, await scorers.score_samples(samples) if asked else [], strict=True))
        lost = {parts[index].live for index, score in found.items() if score is None}
        several_roles = len({part.dialogue.role for part in parts}) > 1
        episodes = []
        for index, part in enumerate(parts):
            attempt, dialogue = part.live.request, part.dialogue
            score, title = found.get(index) or Score(0.0, {}), dialogue.environment
            reward = score.reward if part.reward is None else part.reward
            reward += sum(dialogue.turn_rewards)
            details = {**score.details, title: reward}
            details |= {f"{title}/{dialogue.role}": reward} if several_roles else {}
            details |= {f"{title}/{name}": value for name, value in part.logged.items()}
            trajectory = part.chat.trajectory(cut=bool(dialogue.limit))
            episode = Rollout(attempt.group, attempt.prompt, trajectory, Score(reward, details))
            episodes += [replace(episode, dialogue=dialogue)] * (part.live not in lost)
        return episodes

    def _sample(self, part: _Part, scorers: Scorers) -> Any:
        """The last answer, to the row's prompt and after all the turns before it."""
        attempt, chat, policy = part.live.request, part.chat, self._models[POLICY]
        prompt, answer = attempt.prompt, chat.answers[-1]
        assert isinstance(policy, LocalModel)
        if len(chat.turns) > 1 or last_question(chat.turns[0].asked) != prompt.text:
            before = part.dialogue.tokens.ids[: -len(answer.token_ids)].tolist()
            rendered = policy.encoder.decode(before) if scorers.renders else ""
            prompt = replace(prompt, messages=chat.messages[:-1], rendered=rendered)
        prompt = replace(prompt, tools=chat.tools) if chat.tools else prompt
        key = ".".join(map(str, (attempt.group, part.live.number, *chat.key)))
        ending = policy.encoder.stop_texts.get(int(answer.token_ids[-1]), "")
        return scorers.sample(key, prompt, answer.text, ending)
