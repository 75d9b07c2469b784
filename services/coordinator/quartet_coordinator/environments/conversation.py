"""One chat, as messages and as the token ids that the model really saw."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quartet.batch import Ints
from quartet.chat.messages import Message, Schemas
from quartet.client.types import Tokens, Trajectory
from quartet_coordinator.chat.models import Model
from quartet_coordinator.chat.tool_calls import Call


@dataclass(frozen=True)
class Turn:
    asked: Sequence[Message]
    message: Message
    calls: Sequence[Call]
    # A local model records the ids that were added before its answer, and the answer.
    sampled: tuple[Ints, Trajectory] | None = None


@dataclass(eq=False)
class Conversation:
    key: tuple[int, int]  # These number the agent, and the chat among that agent's chats.
    model: Model
    tools: Schemas
    turns: list[Turn] = field(default_factory=list)
    speaking: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def messages(self) -> list[Message]:
        return [message for turn in self.turns for message in (*turn.asked, turn.message)]

    @property
    def answers(self) -> list[Trajectory]:
        return [turn.sampled[1] for turn in self.turns if turn.sampled]

    @property
    def tokens(self) -> Tokens:
        pairs = (turn.sampled for turn in self.turns if turn.sampled)
        parts = [part for context, answer in pairs for part in (context, answer.token_ids)]
        sampled = np.arange(len(parts)) % 2 == 1
        ids = np.concatenate([np.zeros(0, "<i4"), *parts])
        return Tokens(ids, np.repeat(sampled, np.fromiter(map(len, parts), int)))

    def trajectory(self, *, cut: bool) -> Trajectory:
        """Returns the answers joined end to end, with the text of the last one."""
        answers = self.answers
        return Trajectory(
            token_ids=np.concatenate([answer.token_ids for answer in answers]),
            logprobs=np.concatenate([answer.logprobs for answer in answers]),
            versions=[(0, min(answer.policy_version for answer in answers))],
            stopped=not cut and all(answer.stopped for answer in answers),
            text=answers[-1].text,
            kept_counts=np.concatenate([answer.kept_counts for answer in answers]),
            kept_ids=np.concatenate([answer.kept_ids for answer in answers]),
            prefilled=sum(answer.prefilled for answer in answers),
        )
