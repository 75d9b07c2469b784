"""MT-Bench (arXiv 2306.05685): a judge's grade for each of two turns, in tenths."""

from quartet_coordinator.evaluation.suites.base import Answer, Benchmark, Graders, Items, Question
from quartet_coordinator.metrics.results import Scores
from quartet_coordinator.scoring.judge import grade_form, judge_prompt, quoted, read_grade

_TASK = (
    "Grade the last response in this conversation: is it correct, does it do what was asked, "
    "and is it useful? Length is no merit."
)
_FORM = grade_form(1, 10)


def _judge_prompt(question: Question, answer: Answer, turn: int) -> str:
    parts = []
    for index, response in enumerate(answer[: turn + 1]):
        parts += [*question.quoted_turn(index), quoted("response", response)]
    if turn < len(question.against):
        parts += ["A correct last response would be:", quoted("reference", question.against[turn])]
    return judge_prompt(_TASK, parts, _FORM)


async def _grade(graders: Graders, items: Items) -> list[Scores | Exception]:
    prompts = [_judge_prompt(*item, turn) for item in items for turn in range(len(item[1]))]
    verdicts = iter(await graders.ask_judge(prompts, lambda text: read_grade(text, 1, 10), _FORM))
    outcomes: list[Scores | Exception] = []
    for _, answer in items:
        grades = [next(verdicts) for _ in answer]
        tenths = [(1 + 9 * grade) / 10 for grade in grades if isinstance(grade, float)]
        failures = [grade for grade in grades if isinstance(grade, Exception)]
        outcomes.append(failures[0] if failures else _scores(tenths))
    return outcomes


def _scores(tenths: list[float]) -> Scores:
    turns = {f"turn_{number}": grade for number, grade in enumerate(tenths, 1)}
    return Scores(scores={"score": sum(tenths) / len(tenths), **turns})


MT_BENCH = Benchmark(
    "score",
    _grade,
    judged=True,
    max_new_tokens=4096,
    worst=lambda question: _scores([0.1] * len(question.turns)),
)
