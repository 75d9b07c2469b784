"""What a benchmark is."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from quartet_coordinator.agents.cast import Model
from quartet_coordinator.clients.scoring import Scorers
from quartet_coordinator.data.rows import Content, Row
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.results import Answered, Marks

Answer = Sequence[str]  # a response to each turn


class Response(str):
    """One that the policy has just given."""

    rendered_prompt = ""
    ending = ""  # its stop token


@dataclass(frozen=True)
class Question:
    line: int
    turns: Sequence[Content]
    label: Any
    against: Answer = ()  # another's answer

    @property
    def text(self) -> str:
        return last_question(self.turns[0])


@dataclass(frozen=True)
class Graders:
    scorers: Scorers
    judge: Model | None = None


Items = Sequence[tuple[Question, Answer]]
# An exception stands for an answer that could not be graded, and says why.
Grade = Callable[[Graders, Items], Awaitable[Sequence[Marks | Exception]]]


@dataclass(frozen=True)
class Benchmark:
    main: str
    grade: Grade
    label: Callable[[Row], Any] = lambda row: None  # what its grader needs of a row
    judged: bool = False
    otherwise: str = ""  # the main figure, where there can be no `main`
    needs_rival: bool = False
    # For figures that need all the prompts.
    finish: Callable[[list[Answered]], list[Answered]] = lambda prompts: prompts


def by_rule(mark: Callable[[Any, str], Marks]) -> Grade:
    """From a function of the label and the last response."""

    async def grade(graders: Graders, items: Items) -> list[Marks]:
        return await asyncio.to_thread(lambda: [mark(own.label, said[-1]) for own, said in items])

    return grade
