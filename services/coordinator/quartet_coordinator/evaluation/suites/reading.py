"""Questions and files of answers, in the forms in which benchmarks publish them."""

import contextlib
import json
import unicodedata
from collections.abc import Iterator, Sequence

from quartet.errors import BadRow, InputError
from quartet_coordinator.data.exchanges import at_last_answer
from quartet_coordinator.data.rows import Content, Row, read_rows
from quartet_coordinator.evaluation.suites.base import Answer
from quartet_coordinator.settings.data import DatasetConfig

_IDS = ("question_id", "uid", "key")
_PROMPTS = ("question", "instruction", "turns")
_ABSENT = object()
# AlpacaEval, FastChat and Arena-Hard keep their answers in these fields.
_ANSWERS = ("output", "choices.0.turns", "messages.1.content.answer")


@contextlib.contextmanager
def blaming_row(row: Row) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise InputError(f"{row.where}: {error}") from None


def turns_of(row: Row) -> Sequence[Content]:
    source = row.source
    if source.prompt_template or row.has(source.prompt_key) or source.is_set("prompt_key"):
        given = None if source.prompt_template else row.get(source.prompt_key)
        if isinstance(given, list) and all(isinstance(turn, str) for turn in given):
            return _texts(given, row.source.prompt_key)
        return [row.prompt()]
    for key in _PROMPTS:
        if given := row.get(key):
            is_alpacas = key == "instruction" and isinstance(given, str) and row.has_prompt
            return [row.prompt()] if is_alpacas else _texts(given, key)
    if row.holds("messages_key"):
        return [at_last_answer(row.content("messages_key"))[0]]
    return [row.prompt()]


def _texts(given: object, key: str) -> list[str]:
    turns = given if isinstance(given, list) else [given]
    turns = [turn.get("content") if isinstance(turn, dict) else turn for turn in turns]
    if not (turns and all(isinstance(turn, str | int | float) for turn in turns)):
        raise BadRow(f"{key!r} must be text, or a list with a text for each turn")
    return [turn if isinstance(turn, str) else json.dumps(turn) for turn in turns]


def answer_of(row: Row, *, is_question: bool = False) -> Answer:
    """Returns the row's answer, which is empty if it is null. The field `answer` often holds the
    right answer and not the model's, so it counts only in the questions' file, or on its own.
    """
    response_key = row.source.response_key
    others = {key.strip().casefold() for key in row.record} - {*_IDS, *_PROMPTS, "prompt"}
    keys = [response_key, *_ANSWERS]
    if is_question or others == {"answer"}:
        keys.append("answer")
    present = (key for key in keys if row.get(key, _ABSENT) is not _ABSENT)
    key = response_key if row.source.is_set("response_key") else next(present, response_key)
    given = row.need(key, "response_key")
    return _texts("" if given is None else given, key)


def _keys(row: Row) -> list[str]:
    """Returns the id and the text by which a question and its answers are matched."""
    keys = [f"{key} {row.get(key)}" for key in _IDS if row.has(key)][:1]
    with contextlib.suppress(BadRow):
        turns = [turn.strip() if isinstance(turn, str) else turn for turn in turns_of(row)]
        text = json.dumps(turns, ensure_ascii=False).replace("\\r\\n", "\\n")
        keys.append(unicodedata.normalize("NFC", text))
    return keys


def answers_to(questions: Sequence[Row], name: str, source: DatasetConfig) -> list[list[Answer]]:
    """Returns each question's answers in the data set `name`, matched by id or else by text."""
    answers: dict[str, list[Answer]] = {}
    files = {question.where.rpartition(", ")[0] for question in questions}
    for row in read_rows(name, source.eval_split, source):
        with blaming_row(row):
            if not (keys := _keys(row)):
                raise BadRow(f"an answer needs its question's prompt, or its {' or '.join(_IDS)}")
            is_question_file = row.where.rpartition(", ")[0] in files
            for key in keys:
                answers.setdefault(key, []).append(answer_of(row, is_question=is_question_file))
    return [next(filter(None, map(answers.get, _keys(row))), []) for row in questions]
