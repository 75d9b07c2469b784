"""Win rates against other answers, judged in both orders. A tie is half a win.

As in its paper (arXiv 2406.11939), the suite `arena-hard` counts a clear verdict as three games.
"""

import re
from dataclasses import replace
from functools import partial

from quartet_coordinator.evaluation.suites.base import Answer, Benchmark, Graders, Items, Question
from quartet_coordinator.metrics.results import PromptResult, Scores
from quartet_coordinator.metrics.statistics import at_equal_length
from quartet_coordinator.scoring.judge import judge_prompt, quoted

_TASK = (
    "Which of the assistants A and B serves the user better? Correctness comes first. Neither "
    "length nor order is a merit."
)
_FORM = (
    "one verdict: [[A>>B]] if A is clearly better, [[A>B]] if slightly, [[A=B]] for a tie, "
    "[[B>A]] or [[B>>A]]"
)
# Each value says how much better A is.
_VERDICTS = {"A>>B": 2, "A>B": 1, "A=B": 0, "B=A": 0, "B>A": -1, "B>>A": -2}
_VERDICT = re.compile(r"\[\[([AB][>=]{1,2}[AB])]]\Z")
_MAIN = "win_rate_at_equal_length"


def read_verdict(answer: str) -> int | None:
    """Returns the verdict that ends the answer. One that the judge only quotes does not count."""
    match = _VERDICT.search(answer.rstrip(' \t\r\n.*_`"')[-16:])
    return _VERDICTS.get(match[1]) if match else None


def _judge_prompt(question: Question, a: Answer, b: Answer) -> str:
    parts = []
    for turn, (first, second) in enumerate(zip(a, b, strict=True)):
        parts += [*question.quoted_turn(turn), quoted("A", first), quoted("B", second)]
    return judge_prompt(_TASK, parts, _FORM)


def _scores(clear_games: int, leads: tuple[int, int], longer_by: int) -> Scores:
    wins = [0.5 if lead == 0 else float(lead > 0) for lead in leads]
    games = [clear_games if abs(lead) == 2 else 1 for lead in leads]
    scores = {
        "win_rate": (wins[0] * games[0] + wins[1] * games[1]) / sum(games),
        "orders_agree": float(wins[0] == wins[1]),
        "longer_by": float(longer_by),
    }
    return Scores(scores=scores, weights={"win_rate": sum(games) / 2})


async def _grade(clear_games: int, graders: Graders, items: Items) -> list[Scores | Exception]:
    prompts = [
        _judge_prompt(question, *order)
        for question, answer in items
        for order in ((answer, question.against), (question.against, answer))
    ]
    verdicts = await graders.ask_judge(prompts, read_verdict, _FORM)
    outcomes: list[Scores | Exception] = []
    for (question, answer), first, second in zip(items, verdicts[::2], verdicts[1::2], strict=True):
        if isinstance(first, Exception):
            outcomes.append(first)
        elif isinstance(second, Exception):
            outcomes.append(second)
        else:
            longer_by = sum(map(len, answer)) - sum(map(len, question.against))
            outcomes.append(_scores(clear_games, (first, -second), longer_by))
    return outcomes


def _finish(prompts: list[PromptResult]) -> list[PromptResult]:
    wins, longer = ([p.scores[name] for p in prompts] for name in ("win_rate", "longer_by"))
    weights = [prompt.weight("win_rate") for prompt in prompts]
    if (values := at_equal_length(wins, weights, longer)) is None:
        return prompts
    finished = []
    for prompt, value, weight in zip(prompts, values.tolist(), weights, strict=True):
        scores, weighted = {_MAIN: value} | prompt.scores, prompt.weights | {_MAIN: weight}
        finished.append(prompt.model_copy(update={"scores": scores, "weights": weighted}))
    return finished


def _clear_loss(clear_games: int, question: Question) -> Scores:
    weights = dict.fromkeys((_MAIN, "win_rate"), float(clear_games))
    return Scores(scores=dict.fromkeys(weights, 0.0), weights=weights)


WIN_RATE = Benchmark(
    _MAIN,
    partial(_grade, 1),
    judged=True,
    fallback_metric="win_rate",
    needs_baseline=True,
    worst=partial(_clear_loss, 1),
    finish=_finish,
)
ARENA_HARD = replace(
    WIN_RATE, grade=partial(_grade, 3), worst=partial(_clear_loss, 3), max_new_tokens=4096
)
