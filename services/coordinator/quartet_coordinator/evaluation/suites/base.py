"""The types that define a benchmark."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from quartet.chat.messages import Conversation, Messages
from quartet.concurrency import together
from quartet_coordinator.chat.models import Model, RemoteModel, verdicts
from quartet_coordinator.data.rows import Content, Row
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.evaluation.saved_work import SavedWork
from quartet_coordinator.metrics.results import PromptResult, Scores
from quartet_coordinator.scoring.judge import quoted
from quartet_coordinator.scoring.scorers import Scorers

T = TypeVar("T")
Answer = Sequence[str]  # It has a response to each turn.
# So many verdicts fill a replica's batch, and are little to lose to an interruption.
_VERDICTS_AT_ONCE = 256


class Response(str):
    """This is a text that the policy has just sampled, with how it began and ended."""

    rendered_prompt = ""
    ending = ""  # This is its stop token.
    truncated = False  # It reached the token limit.
    token_ids: Sequence[int] = ()
    version = 0  # of the policy


@dataclass(frozen=True)
class Question:
    line: int
    turns: Sequence[Content]
    label: Any
    against: Answer = ()  # This is the baseline answer, or the reference answer.
    context: Conversation = field(default_factory=Conversation)  # The row's other fields give it.
    row_json: str = ""  # It is set if a scorer could read the row.

    def later_messages(self, answers: Answer) -> Messages:
        """Returns each answer so far that a further turn follows, with that turn."""
        pairs = zip(answers, self.turns[1:], strict=False)
        return [
            {"role": role, "content": str(text)}
            for pair in pairs
            for role, text in zip(("assistant", "user"), pair, strict=True)
        ]

    def quoted_turn(self, turn: int) -> list[str]:
        """Returns the user's turn, after any messages that come with it, as a judge sees them."""
        asked = self.turns[turn]
        earlier = [] if isinstance(asked, str) else asked[:-1]
        parts = [quoted("earlier", f"{m['role']}: {m['content']}") for m in earlier]
        return [*parts, quoted("user", last_question(asked))]

    @property
    def text(self) -> str:
        return last_question(self.turns[0])


@dataclass(frozen=True)
class Graders:
    scorers: Scorers
    judge: Model | None = None
    saved_verdicts: SavedWork = field(default_factory=SavedWork)
    saved_scores: SavedWork = field(default_factory=SavedWork)

    async def ask_judge(
        self, questions: Sequence[str], read: Callable[[str], T | None], form: str
    ) -> list[T | Exception]:
        """Returns a verdict on each question. Each is saved as it arrives, and asked for once."""
        judge, saved = self.judge, self.saved_verdicts
        assert judge is not None
        results: dict[str, Any] = {question: saved.get(question) for question in questions}
        missing = [question for question, verdict in results.items() if verdict is None]

        async def ask(part: Sequence[str]) -> None:
            answers = await verdicts(judge, part, read, form)
            for question, verdict in zip(part, answers, strict=True):
                results[question] = verdict
                if not isinstance(verdict, Exception):
                    saved.put(question, verdict)

        if isinstance(judge, RemoteModel):
            await together(ask([question]) for question in missing)
        else:
            size = _VERDICTS_AT_ONCE * judge.sampler.pool.size if saved.path else len(questions)
            for start in range(0, len(missing), size):
                await ask(missing[start : start + size])
        return [results[question] for question in questions]


Items = Sequence[tuple[Question, Answer]]
# An exception stands for an answer that could not be graded, and says why.
Grade = Callable[[Graders, Items], Awaitable[Sequence[Scores | Exception]]]


@dataclass(frozen=True)
class Benchmark:
    main: str
    grade: Grade
    label: Callable[[Row], Any] = lambda row: None  # It reads what the grader needs from a row.
    judged: bool = False
    fallback_metric: str = ""  # This is the main metric if `main` cannot be computed.
    needs_baseline: bool = False
    max_new_tokens: int = 1024
    grades_thinking: bool = False  # If so, the grader also gets a response's `<think>` text.
    # It gives the scores of an answer that could not be graded, if the metrics have known limits.
    worst: Callable[[Question], Scores] | None = None
    # It adds the metrics that need all the graded prompts.
    finish: Callable[[list[PromptResult]], list[PromptResult]] = lambda prompts: prompts


def by_rule(score: Callable[[Any, str], Scores]) -> Grade:
    """Makes a grader from a function of the label and the last response."""

    async def grade(graders: Graders, items: Items) -> list[Scores]:
        return await asyncio.to_thread(lambda: [score(q.label, answer[-1]) for q, answer in items])

    return grade
