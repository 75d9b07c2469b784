"""GSM8K (arXiv 2110.14168): whether the final number is the answer."""

import re
from decimal import Decimal

from quartet_coordinator.data.rows import BadRow, Row
from quartet_coordinator.results import Marks
from quartet_coordinator.suites.base import Benchmark, by_rule

# A minus after a digit or a bracket subtracts, and a comma counts only before three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)", re.ASCII)


# Before the last line, a `####` with more than a number after it is a heading.
_MARK = re.compile(r"\\boxed|####(?=[^\n#]{0,200}\Z|[ $]{0,4}[-\d,.]{1,40} {0,4}\r?\n)")


def final_number(text: str) -> Decimal | None:
    """The first after the last mark of an answer, or else the last of all."""
    text = text.replace("{,}", ",").rstrip()
    marked = max((found.start() for found in _MARK.finditer(text)), default=-1)
    numbers = _NUMBER.findall(text, marked)[:1] if marked >= 0 else []
    numbers = numbers or _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def _label(row: Row) -> Decimal:
    key = row.source.label_key
    key = key if row.has(key) or not row.has("answer") else "answer"
    if (number := final_number(str(row.need(key, "label_key")))) is None:
        raise BadRow(f"{key!r} holds no number")
    return number


def _mark(label: Decimal, response: str) -> Marks:
    return Marks(scores={"accuracy": float(final_number(response) == label)})


GSM8K = Benchmark("accuracy", by_rule(_mark), _label)
