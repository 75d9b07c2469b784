"""Runs episodes in their environments, and turns each of the policy's chats into a rollout."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from quartet.client.rollout import Sampling
from quartet.client.types import SampleRequest
from quartet.concurrency import task_group, together
from quartet.environment.episode import POLICY
from quartet.v1.reward_pb2 import Sample
from quartet_coordinator.chat.models import LocalModel, Model
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.environments.conversation import Conversation
from quartet_coordinator.environments.episode import LiveEpisode, RolloutContext
from quartet_coordinator.environments.openai_server import OpenAIServer
from quartet_coordinator.environments.turn_batcher import TurnBatcher
from quartet_coordinator.environments.workers import EpisodeInterrupted, EpisodeLost, WorkerPool
from quartet_coordinator.scoring.scorers import Scorers
from quartet_coordinator.settings.agents import EnvironmentConfig, environment_title
from quartet_coordinator.types import Dialogue, Rollout, Score

log = logging.getLogger(__name__)

_MOST_TRIES = 32


@dataclass
class EpisodeStats:
    """This counts how episodes ended, and keeps their records by group and episode number."""

    counts: Counter[str] = field(default_factory=Counter)
    last_cause: str = ""
    records: dict[tuple[int, int], list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class _TrainedChat:
    episode: LiveEpisode
    chat: Conversation
    dialogue: Dialogue
    reward: float | None  # If the environment gave none, the scorers decide it.
    logged: Mapping[str, float]


@dataclass
class EnvironmentRunner:
    settings: EnvironmentConfig
    workers: WorkerPool
    policy: LocalModel
    frozen: Mapping[str, Model]
    _: KW_ONLY
    top_p: float
    needs_rewards: bool  # A method that learns from a teacher needs none.
    has_eval_rewards: bool  # If so, even held-out chats that have a reward are scored.
    _server: OpenAIServer = field(default_factory=OpenAIServer)

    async def close(self) -> None:
        self.workers.stop()
        await self._server.close()

    @contextlib.asynccontextmanager
    async def context(
        self, sampling: Sampling, scorers: Scorers, *, held_out: bool
    ) -> AsyncIterator[RolloutContext]:
        batcher, models = TurnBatcher(self.policy.sampler), {POLICY: self.policy, **self.frozen}
        top_p, open_endpoint = self.top_p, self._server.open
        async with task_group() as tasks:
            batching = tasks.create_task(batcher.run())
            yield RolloutContext(
                self.settings, models, scorers, batcher, sampling, top_p, held_out, open_endpoint
            )
            batching.cancel()

    async def collect(
        self, context: RolloutContext, request: SampleRequest, scorers: Scorers, stats: EpisodeStats
    ) -> list[Rollout]:
        """Runs a group's episodes. Returns the rollouts of those not lost, by role and seed."""

        async def run(number: int) -> list[_TrainedChat]:
            try:
                episode, outcome = await self._run_episode(context, request, number)
                chats = list(self._trained_chats(episode, outcome, context.scorers))
            except EpisodeLost as loss:
                title = environment_title(request.prompt.environment)
                log.warning("%s lost an episode of line %d:\n%s", title, request.prompt.id, loss)
                stats.counts[loss.kind] += 1
                stats.last_cause = f"{title}: {str(loss).strip().splitlines()[-1]:.300}"
                return []
            if limit := outcome["limit"] or episode.limit:
                stats.counts[f"at_limit/{limit}"] += 1
            # There is no chat if, for example, the opponent ends a game with its first move.
            stats.counts["empty"] += not chats
            stats.records[request.group, number] = outcome["records"]
            return chats

        chats = list(itertools.chain(*await together(map(run, range(len(request.seeds))))))
        score_all = context.held_out and self.has_eval_rewards
        rollouts = await self._score(chats, scorers, score_all, stats)
        return sorted(rollouts, key=lambda rollout: rollout.advantage_group)

    async def _run_episode(
        self, context: RolloutContext, request: SampleRequest, number: int
    ) -> tuple[LiveEpisode, dict[str, Any]]:
        """Restarts the episode if its worker ends, until it has caused two crashes by itself."""
        gate: asyncio.Semaphore | None = None
        crashes = 0
        for _ in range(_MOST_TRIES):
            async with gate or contextlib.nullcontext():
                worker = await self.workers.get(request.group * len(request.seeds) + number)
                episode = LiveEpisode(context, request, number)
                try:
                    with episode.cleanup:
                        return episode, await worker.run(episode)
                except EpisodeInterrupted as interruption:
                    gate, cause = interruption.gate or gate, str(interruption)
                    if (crashes := crashes + interruption.is_sole_suspect) == 2:
                        break
        raise EpisodeLost("failed", cause)

    def _trained_chats(
        self, episode: LiveEpisode, outcome: Mapping[str, Any], scorers: Scorers
    ) -> Iterator[_TrainedChat]:
        for (number, _), chat in sorted(episode.conversations.items()):
            agent = outcome["agents"][number]
            given, reward, role = agent["turn_rewards"], agent["reward"], agent["role"]
            # It is copied, since a request to the chat's endpoint may still be under way.
            chat = replace(chat, turns=chat.turns[: None if given is None else len(given)])
            if not (chat.turns and agent["train"] and chat.model is self.policy):
                continue
            turn_rewards = given or [None] * len(chat.turns)
            if reward is None and (outcome["limit"] or episode.was_refused):
                reward = self.settings.limit_reward
            elif reward is None and not scorers.titles:
                if set(turn_rewards) == {None} and self.needs_rewards:
                    raise EpisodeLost("failed", f"{role} got no reward; set one, or [[rewards]]")
                reward = 0.0
            dialogue = Dialogue(
                episode.number,
                environment_title(episode.request.prompt.environment),
                role,
                chat.tokens,
                [len(answer.token_ids) for answer in chat.answers],
                [turn_reward or 0.0 for turn_reward in turn_rewards],
                chat.messages,
                outcome["limit"] or episode.limit,
            )
            yield _TrainedChat(episode, chat, dialogue, reward, outcome["logged"])

    async def _score(
        self, chats: Sequence[_TrainedChat], scorers: Scorers, score_all: bool, stats: EpisodeStats
    ) -> list[Rollout]:
        """Returns a rollout for each chat, without the episodes in which a chat got no reward."""
        asked = [i for i, trained in enumerate(chats) if score_all or trained.reward is None]
        samples = [self._sample(chats[index], scorers) for index in asked]
        unscored: list[int] = []
        results = await scorers.score_samples(samples, unscored) if asked else []
        scores = dict(zip(asked, results, strict=True))
        inapplicable = {asked[at] for at in unscored}
        failed = {chats[i].episode for i in scores.keys() - inapplicable if scores[i] is None}
        lost = failed | {chats[i].episode for i in inapplicable if chats[i].reward is None}
        stats.counts["unscored"] += len(lost - failed)
        several_roles = len({trained.dialogue.role for trained in chats}) > 1
        rollouts = []
        for index, trained in enumerate(chats):
            if trained.episode in lost:
                continue
            request, dialogue = trained.episode.request, trained.dialogue
            score, title = scores.get(index) or Score(0.0, {}), dialogue.environment
            reward = score.reward if trained.reward is None else trained.reward
            reward += sum(dialogue.turn_rewards)
            details = {**score.details, title: reward}
            details |= {f"{title}/{dialogue.role}": reward} if several_roles else {}
            details |= {f"{title}/{name}": value for name, value in trained.logged.items()}
            trajectory = trained.chat.trajectory(cut=bool(dialogue.limit))
            score = replace(score, reward=reward, details=details)
            rollouts.append(
                Rollout(request.group, request.prompt, trajectory, score, dialogue=dialogue)
            )
        return rollouts

    def _sample(self, trained: _TrainedChat, scorers: Scorers) -> Sample:
        """Returns the chat's last answer as a sample, with all earlier turns as its context."""
        request, chat = trained.episode.request, trained.chat
        prompt, answer = request.prompt, chat.answers[-1]
        if len(chat.turns) > 1 or last_question(chat.turns[0].asked) != prompt.text:
            before = trained.dialogue.tokens.ids[: -len(answer.token_ids)].tolist()
            rendered = self.policy.encoder.decode(before) if scorers.renders else ""
            prompt = replace(prompt, messages=chat.messages[:-1], rendered=rendered)
        prompt = replace(prompt, tools=chat.tools) if chat.tools else prompt
        key = ".".join(map(str, (trained.episode.number, *chat.key)))
        return scorers.sample_of_trajectory(request.group, key, prompt, answer)
