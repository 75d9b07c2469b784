"""GSM8K (arXiv 2110.14168): whether the final answer is the right number."""

import re
from fractions import Fraction

from quartet.errors import BadRow
from quartet.final_answer import final_answer
from quartet.numerals import DECIMAL, POWER_OF_TEN, read_numeral
from quartet.reasoning import after_reasoning
from quartet_coordinator.data.rows import Row
from quartet_coordinator.evaluation.suites.base import Benchmark, by_rule
from quartet_coordinator.metrics.results import Scores

# A minus after a digit or a bracket subtracts.
_NUMBER = re.compile(
    r"(?:(?<![\w)}])-(?:\\?\$)?)?"
    rf"(?:[0-9]*\\frac\{{{DECIMAL}\}}\{{{DECIMAL}\}}|{DECIMAL}(?:/{DECIMAL}|{POWER_OF_TEN})?)"
)
# This matches a unit's power, as in `cm^2`.
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z}])\^\{?[23]\}?")
_OPERATION = re.compile(r"\\(?:sqrt|pi|frac|log|ln)|[\u221a\u03c0]")


def _number_in(part: str, *, is_marked: bool) -> Fraction | None:
    result = _UNIT_POWER.sub("", part.rpartition("=")[2])
    if numeral := read_numeral(result):
        return numeral.value
    numbers = [match[0] for match in _NUMBER.finditer(result)]
    if not numbers or _OPERATION.search(_NUMBER.sub("", result)) or (is_marked and numbers[1:]):
        return None
    return numeral.value if (numeral := read_numeral(numbers[-1])) else None


def final_number(text: str, rendered_prompt: str = "") -> Fraction | None:
    """Returns the final answer as the `math` rule finds it, or None unless that is one number."""
    if not (answer := final_answer(after_reasoning(text, rendered_prompt) or "")):
        return None
    numbers = {_number_in(part, is_marked=answer.is_marked) for part in answer.parts}
    return numbers.pop() if len(numbers) == 1 else None


def _label(row: Row) -> Fraction:
    key = row.source.label_key
    key = key if row.has(key) or not row.has("answer") else "answer"
    if (number := final_number(str(row.need(key, "label_key")))) is None:
        raise BadRow(f"{key!r} holds no number")
    return number


def _score(label: Fraction, response: str) -> Scores:
    given = final_number(response, getattr(response, "rendered_prompt", ""))
    return Scores(scores={"accuracy": float(given == label)})


GSM8K = Benchmark("accuracy", by_rule(_score), _label)
