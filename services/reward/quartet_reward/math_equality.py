"""Whether two answers are equal. math-verify compares all but plain numbers and words."""

import functools
import math
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from quartet.numerals import DECIMAL, POWER_OF_TEN, SIGNIFICANT_DIGITS, read_numeral

_TEXT_COMMAND = re.compile(r"\\(?:text\w{0,2}|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:(?:[-' ]|, ?)[^\W\d_]+)*")
# Lower-case letters that spell no word, such as `xy`, `abc` and `mgh`, are a product.
_PRODUCT = re.compile(r"[abcxyz]{2,}|[b-df-hj-np-tv-xz]{2,}|pi")
_CHOICE = re.compile(r"\(?([A-J])\)?|\(([a-j])\)")
_CHOSEN = re.compile(r"(?:(?i:option|choice) )?(?:\(([A-Ja-j])\)|([A-Ja-j])(?:[.:)]|\Z))(.*)", re.S)
_FURTHER_CHOICE = re.compile(r"(?:,|\bor|\band) *\(?[A-J]\b|\([A-J]\)")
_CLOCK = re.compile(r"0?([0-9]{1,2}:[0-5][0-9])(?:[\\, ~]*([ap])\.?m\.?)?")
_UNIT = re.compile(r"(?<=[0-9}%])[\\, ~]+(?!(?:and|or|pi)\b)[^\W\d_]{3,}(?: [^\W\d_]+)*\Z")
_SCIENTIFIC = re.compile(rf"(?<![\w.^/])({DECIMAL}){POWER_OF_TEN}(?![\w^.!])")
_VARIABLE = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z](?![a-zA-Z]| ?=)")
_UNICODE_ROOT = re.compile(r"\u221a(?:([0-9]+|[a-z])|\(([^()]*)\))")
# SymPy would take minutes, or all the memory, to write out a number with more digits.
_MOST_DIGITS = 10**5


class UnreadableLabel(ValueError):
    pass


def _without_markup(text: str) -> str:
    text = _TEXT_COMMAND.sub(r" \1 ", text).replace("\\ ", " ")
    return " ".join(text.split()).strip("$*\"'. ")


def is_in_words(label: str) -> bool:
    """Returns whether the label is text, such as `east`, or the letter of a choice."""
    text = _without_markup(label)
    is_product = text == label and _PRODUCT.fullmatch(text)
    return bool(_CHOICE.fullmatch(text) or (_WORDS.fullmatch(text) and not is_product))


def _equal_in_words(label: str, answer: str) -> bool:
    label, answer = _without_markup(label), _without_markup(answer)
    if choice := _CHOICE.fullmatch(label):
        chosen = _CHOSEN.fullmatch(answer)
        if not chosen or _FURTHER_CHOICE.search(chosen[3]):
            return False
        return (chosen[1] or chosen[2]).lower() == (choice[1] or choice[2]).lower()
    ours, theirs = (set(re.split(", ?(?:and )?| and ", t.casefold())) for t in (label, answer))
    return ours == theirs


def _written_out(match: re.Match[str]) -> str:
    exponent = next(filter(None, match.groups()[1:]))
    return f"{Decimal(match[1].replace(',', '') + 'e' + exponent):f}"


@functools.lru_cache(maxsize=64)
def _parse(text: str, *, units: bool = True) -> list[Any]:
    """Returns math-verify's readings: an expression if it can make one, and the normalised text."""
    # math-verify would read `2.5e-3` as 2.5 times Euler's number, less 3.
    text = _SCIENTIFIC.sub(_written_out, text.strip().strip("$").replace("**", "^"))
    text = _UNICODE_ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    text = re.sub(r"\b([0-9]+) ([0-9]+)/([0-9]+)\b", r"\1\\frac{\2}{\3}", text)
    base = LatexExtractionConfig(boxed_match_priority=0)
    config = replace(base, normalization_config=replace(base.normalization_config, units=units))
    # If the whole cannot be read, it must not settle for some number inside it.
    boxed = f"\\boxed{{{' '.join(text.split())}}}"
    return list(parse(boxed, [config], extraction_mode="first_match", parsing_timeout=None))


def parse_label(label: str) -> None:
    """Raises UnreadableLabel if no answer could be equal to it."""
    if not (read_numeral(label) or is_in_words(label) or _parse(label)):
        raise UnreadableLabel("the label cannot be read as mathematics")


def _digits(expression: Any) -> float:
    """Estimates how many digits a power or a factorial has, without working it out."""
    if not (isinstance(expression, sympy.Pow | sympy.factorial) and expression.is_number):
        return 0
    sizes = [abs(argument.evalf(5)) for argument in expression.args]
    if not (sizes[0].is_Float and sizes[-1].is_Float):
        return 0
    return float(abs(sympy.log(sizes[0], 10).evalf(5)) * sizes[-1])


def _is_astronomical(readings: list[Any]) -> bool:
    """Returns whether any part is huge. Inner parts come first, so none such is evaluated."""
    expressions = (item for item in readings if isinstance(item, sympy.Basic))
    parts = (part for item in expressions for part in sympy.postorder_traversal(item))
    return any(_digits(part) > _MOST_DIGITS for part in parts)


def _leading_zeros(readings: list[Any]) -> int:
    """Returns the most zeros after the point in any number in the expressions, once evaluated."""
    zeros = 0
    for expression in (r for r in readings if isinstance(r, sympy.Basic | sympy.MatrixBase)):
        for part in expression.atoms(sympy.Float, sympy.Rational, sympy.Pow, sympy.Mul, sympy.exp):
            if part.is_number and (size := abs(part.doit().evalf(5))).is_Float and 0 < size < 1:
                zeros = max(zeros, math.floor(-sympy.log(size, 10).evalf(5)))
    return zeros


def _equal_as_mathematics(label: str, answer: str) -> bool:
    # math-verify takes a last letter for a unit, and so `2h` for `2m`.
    units = not all(_VARIABLE.search(_TEXT_COMMAND.sub("", text)) for text in (label, answer))
    expected, given = _parse(label, units=units), _parse(answer, units=units)
    astronomical = _is_astronomical(expected), _is_astronomical(given)
    if any(astronomical):
        if not all(astronomical) or expected[0] == given[0]:
            return all(astronomical)
        zeros = 0
    else:
        # math-verify rounds to fixed decimal places, at which all small numbers would be equal.
        zeros = _leading_zeros([*expected, *given])
    precision = {"float_rounding": SIGNIFICANT_DIGITS + zeros, "numeric_precision": 15 + zeros}
    return bool(verify(expected, given, **precision, timeout_seconds=None))


def is_equal(label: str, answer: str) -> bool:
    if is_in_words(label):
        return _equal_in_words(label, answer)
    ours, theirs = _without_markup(label).lower(), _without_markup(answer).lower()
    # Times of day are not ratios: 4:30 is not 8:60.
    if (time := _CLOCK.fullmatch(ours)) and re.match("[0-9]+:[0-9]{2}", theirs):
        other = _CLOCK.fullmatch(theirs)
        return bool(other and time[1] == other[1] and len({time[2], other[2]} - {None}) < 2)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", label) and not read_numeral(answer):
        answer = re.sub(r"^(-?[0-9]+),([0-9]+)$", r"\1.\2", answer)
    expected, given = (
        read_numeral(text) or read_numeral(_UNIT.sub("", _without_markup(text)))
        for text in (label, answer)
    )
    if expected and given:
        return expected.equals(given)
    return _equal_as_mathematics(label, answer)
