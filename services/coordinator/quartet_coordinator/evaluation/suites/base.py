"""What a benchmark is."""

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
from quartet_coordinator.scoring.scorers import Scorers

T = TypeVar("T")
Answer = Sequence[str]  # a response to each turn
# For a judge on the replicas: enough to fill a batch, and little to lose to an interruption.
_VERDICTS_AT_ONCE = 256


class Response(str):
    """One that the policy has just given."""

    rendered_prompt = ""
    ending = ""  # its stop token
    truncated = False  # it reached the token limit


@dataclass(frozen=True)
class Question:
    line: int
    turns: Sequence[Content]
    label: Any
    against: Answer = ()  # another's answer
    context: Conversation = field(default_factory=Conversation)  # from its row's other fields

    def later_messages(self, answers: Answer) -> Messages:
        """Each of the answers so far that has a further turn, and that turn."""
        pairs = zip(answers, self.turns[1:], strict=False)
        return [
            {"role": role, "content": str(text)}
            for pair in pairs
            for role, text in zip(("assistant", "user"), pair, strict=True)
        ]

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
        self, questions: Sequence[str], read: Callable[[str], T | None], reminder: str
    ) -> list[T | Exception]:
        """The verdict on each question. Each is saved as it arrives, and never paid for twice."""
        judge, saved = self.judge, self.saved_verdicts
        assert judge is not None
        results: dict[str, Any] = {question: saved.get(question) for question in questions}
        missing = [question for question, verdict in results.items() if verdict is None]

        async def ask(part: Sequence[str]) -> None:
            answers = await verdicts(judge, part, read, reminder)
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
    label: Callable[[Row], Any] = lambda row: None  # what its grader needs of a row
    judged: bool = False
    fallback_metric: str = ""  # the main figure, where there can be no `main`
    needs_baseline: bool = False
    max_new_tokens: int = 1024
    grades_thinking: bool = False  # its grader gets a response's `<think>` text too
    # The marks of an answer that could not be graded, if its figures have known limits.
    worst: Callable[[Question], Scores] | None = None
    # For figures that need all the graded prompts.
    finish: Callable[[list[PromptResult]], list[PromptResult]] = lambda prompts: prompts


def by_rule(score: Callable[[Any, str], Scores]) -> Grade:
    """From a function of the label and the last response."""

    async def grade(graders: Graders, items: Items) -> list[Scores]:
        return await asyncio.to_thread(
            lambda: [score(question.label, answer[-1]) for question, answer in items]
        )

    return grade
