"""Playing rows in their environments, and turning each of the policy's chats into an episode."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from quartet.environment.episode import POLICY

from quartet.client.rollout import Sampling
from quartet.client.sampler import Sampler
from quartet.client.types import SampleRequest
from quartet.concurrency import task_group, together
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.chat.models import LocalModel, Model
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.environments.conversation import Conversation
from quartet_coordinator.environments.openai_server import OpenAIServer
from quartet_coordinator.environments.episode import LiveEpisode, RolloutContext
from quartet_coordinator.environments.turn_batcher import TurnBatcher
from quartet_coordinator.environments.workers import EpisodeInterrupted, EpisodeLost, WorkerPool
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
class _TrainedChat:
    """A chat that is to be trained on. Without a reward, it takes the scorers'."""

    episode: LiveEpisode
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
        self._workers = WorkerPool(config.environments, config.environment, folder.logs)
        self._server = OpenAIServer()

    async def start(self) -> None:
        await self._workers.start()

    async def close(self) -> None:
        self._workers.stop()
        await self._server.close()

    @contextlib.asynccontextmanager
    async def context(
        self, sampling: Sampling, scorers: Scorers, *, held_out: bool
    ) -> AsyncIterator[RolloutContext]:
        batcher, opener = TurnBatcher(self._sampler), self._server.open
        async with task_group() as tasks:
            running = tasks.create_task(batcher.run())
            yield RolloutContext(
                self._settings, self._models, scorers, batcher, sampling, held_out, opener
            )
            running.cancel()

    async def collect(
        self, context: RolloutContext, request: SampleRequest, scorers: Scorers, stats: EpisodeStats
    ) -> list[Rollout]:
        """Those of a group that were not lost, by role and seed."""

        async def run(number: int) -> list[_TrainedChat]:
            try:
                episode, outcome = await self._run_episode(context, request, number)
                chats = list(self._trained_chats(episode, outcome))
            except EpisodeLost as loss:
                title = environment_title(request.prompt.environment)
                log.warning("%s lost an episode of line %d:\n%s", title, request.prompt.id, loss)
                stats.counts[loss.kind] += 1
                stats.last_cause = f"{title}: {str(loss).strip().splitlines()[-1]:.300}"
                return []
            if limit := outcome["limit"] or episode.limit:
                stats.counts[f"at_limit/{limit}"] += 1
            # As when the other player ends a game with its first move.
            stats.counts["empty"] += not chats
            stats.records[request.group, number] = outcome["records"]
            return chats

        results = await together(map(run, range(len(request.seeds))))
        rollouts = await self._scored(
            [trained for chats in results for trained in chats], scorers, context
        )
        return sorted(rollouts, key=lambda rollout: rollout.advantage_group)

    async def _run_episode(
        self, context: RolloutContext, request: SampleRequest, number: int
    ) -> tuple[LiveEpisode, dict[str, Any]]:
        """Again from its start, if its worker ends through no fault of its own."""
        gate: asyncio.Semaphore | None = None
        crashes = 0
        for _ in range(_MOST_TRIES):
            async with gate or contextlib.nullcontext():
                worker = await self._workers.get(request.group * len(request.seeds) + number)
                episode = LiveEpisode(context, request, number)
                try:
                    with episode.ending:
                        return episode, await worker.run(episode)
                except EpisodeInterrupted as interruption:
                    gate, cause = interruption.gate or gate, str(interruption)
                    if (crashes := crashes + interruption.is_sole_suspect) == 2:
                        break
        raise EpisodeLost("failed", cause)

    def _trained_chats(
        self, episode: LiveEpisode, outcome: Mapping[str, Any]
    ) -> Iterator[_TrainedChat]:
        title = environment_title(episode.request.prompt.environment)
        for (number, _), chat in sorted(episode.conversations.items()):
            agent = outcome["agents"][number]
            given = agent["turn_rewards"]
            # A copy, since a request to its endpoint may still be under way.
            chat = replace(chat, turns=chat.turns[: None if given is None else len(given)])
            if not (chat.turns and agent["train"] and chat.model is self._models[POLICY]):
                continue
            given, reward = given or [None] * len(chat.turns), agent["reward"]
            if reward is None and (outcome["limit"] or episode.was_refused):
                reward = self._settings.limit_reward
            elif reward is None and not self._config.rewards:
                if set(given) == {None} and not ALGORITHMS[self._config.algorithm].has_teacher:
                    raise EpisodeLost(
                        "failed", f"{agent['role']} got no reward; set one, or [[rewards]]"
                    )
                reward = 0.0
            dialogue = Dialogue(
                episode.number,
                title,
                agent["role"],
                chat.tokens,
                [len(answer.token_ids) for answer in chat.answers],
                [value or 0.0 for value in given],
                chat.messages,
                outcome["limit"] or episode.limit,
            )
            yield _TrainedChat(episode, chat, dialogue, reward, outcome["logged"])

    async def _scored(
        self, chats: Sequence[_TrainedChat], scorers: Scorers, context: RolloutContext
    ) -> list[Rollout]:
        """An episode counts only if all its chats have a reward."""
        watched = context.held_out and bool(self._config.eval.rewards)
        asked = [index for index, trained in enumerate(chats) if watched or trained.reward is None]
        samples = [self._sample(chats[index], scorers) for index in asked]
        scores = dict(
            zip(asked, await scorers.score_samples(samples) if asked else [], strict=True)
        )
        lost = {chats[index].episode for index, score in scores.items() if score is None}
        several_roles = len({trained.dialogue.role for trained in chats}) > 1
        rollouts = []
        for index, trained in enumerate(chats):
            request, dialogue = trained.episode.request, trained.dialogue
            score, title = scores.get(index) or Score(0.0, {}), dialogue.environment
            reward = score.reward if trained.reward is None else trained.reward
            reward += sum(dialogue.turn_rewards)
            details = {**score.details, title: reward}
            details |= {f"{title}/{dialogue.role}": reward} if several_roles else {}
            details |= {f"{title}/{name}": value for name, value in trained.logged.items()}
            trajectory = trained.chat.trajectory(cut=bool(dialogue.limit))
            rollout = Rollout(request.group, request.prompt, trajectory, Score(reward, details))
            rollouts += [replace(rollout, dialogue=dialogue)] * (trained.episode not in lost)
        return rollouts

    def _sample(self, trained: _TrainedChat, scorers: Scorers) -> Any:
        """The last answer, to the row's prompt and after all the turns before it."""
        request, chat, policy = trained.episode.request, trained.chat, self._models[POLICY]
        prompt, answer = request.prompt, chat.answers[-1]
        assert isinstance(policy, LocalModel)
        if len(chat.turns) > 1 or last_question(chat.turns[0].asked) != prompt.text:
            before = trained.dialogue.tokens.ids[: -len(answer.token_ids)].tolist()
            rendered = policy.encoder.decode(before) if scorers.renders else ""
            prompt = replace(prompt, messages=chat.messages[:-1], rendered=rendered)
        prompt = replace(prompt, tools=chat.tools) if chat.tools else prompt
        key = ".".join(map(str, (request.group, trained.episode.number, *chat.key)))
        ending = policy.encoder.stop_texts.get(int(answer.token_ids[-1]), "")
        return scorers.sample(key, prompt, answer.text, ending)
