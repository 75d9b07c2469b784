"""Reading a number exactly, however a person or a model has written it."""

import re
from dataclasses import dataclass
from fractions import Fraction

# A comma separates thousands only before exactly three digits.
DIGITS = r"(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
DECIMAL = rf"(?:{DIGITS}(?:\.[0-9]+)?|\.[0-9]+)"
# This matches `e-3`, `\times 10^{-3}` and `* 10^-3`. The one group that matches is the exponent.
POWER_OF_TEN = (
    r"(?:[eE]([-+]?[0-9]{1,3})(?![0-9])"
    r"| ?(?:\\times|\\cdot|[*x\u00d7\u00b7]) ?10 ?\^ ?"
    r"(?:[{(] ?([-+]?[0-9]{1,3}) ?[})]|([-+]?[0-9]{1,3})))"
)
_SCIENTIFIC = re.compile(rf"({DECIMAL})(?:{POWER_OF_TEN})?")
_QUOTIENT = re.compile(
    rf"(?:([0-9]+) )?({DECIMAL}) ?/ ?({DECIMAL})"
    rf"|(?:([0-9]+) ?)?\\frac ?{{({DECIMAL})}} ?{{({DECIMAL})}}"
)
_REPLACEMENTS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\u2212\u2013](?= ?[0-9.\\$])|\u2212", "-"),
        (r"\{,\}|,\\! ?", ","),
        (r"(?<=[0-9])(?:\\,|\u2009|\u202f)(?=[0-9]{3}(?![0-9]))", ","),
        (r"\\[cdt]frac", r"\\frac"),
    ]
]
_DECORATION = re.compile(r"\\?[$\u20ac\u00a3\u00a5\u20b9]|\\[,;! ]|~|\*\*|\^ ?\{?\\circ\}?|\u00b0")
_SPACED_THOUSANDS = re.compile(r"-?[0-9]{1,3}(?: [0-9]{3})+(?:\.[0-9]+)?")
_PERCENT = re.compile(r" ?(?:\\?%|percent)\Z")
_MOST_CHARACTERS = 1000
# A decimal with at least so many significant digits may stand for a number that rounds to it.
SIGNIFICANT_DIGITS = 6
# A sum such as 1234.56 has that many digits too, and is exact.
_FEWEST_ROUNDED_PLACES = 4


@dataclass(frozen=True)
class Numeral:
    value: Fraction  # as written, so 25 for 25%
    is_percentage: bool
    rounding: Fraction  # The number that was rounded to `value` lies at most this far from it.

    def equals(self, other: "Numeral") -> bool:
        """25% equals both 25 and 0.25, since a label may leave out the sign or mean the share."""
        scales = [(1, 1)]
        if self.is_percentage != other.is_percentage:
            scales.append((1, 100) if self.is_percentage else (100, 1))
        return any(
            (distance := abs(self.value * ours - other.value * theirs)) == 0
            or distance < max(self.rounding * ours, other.rounding * theirs)
            for ours, theirs in scales
        )


def plain_notation(text: str) -> str:
    """Returns the text with one spelling for minus signs, thousands separators and fractions."""
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    return text


def _decimal(text: str) -> Fraction:
    return Fraction(text.replace(",", ""))


def _rounding(decimal: str) -> Fraction:
    """Returns half a unit in the last place of a long decimal, or 0 for an exact one."""
    places = len(decimal.partition(".")[2])
    digits = len(re.sub("[,.]", "", decimal).lstrip("0"))
    # Zeros at the end, as in 1.000000, say that a number is exact.
    if digits < SIGNIFICANT_DIGITS or places < _FEWEST_ROUNDED_PLACES or decimal.endswith("000"):
        return Fraction(0)
    # A label that was computed in floating point, such as 0.30000000000000004, is less precise.
    return max(Fraction(1, 2 * 10**places), _decimal(decimal) / 10**15)


def read_numeral(text: str) -> Numeral | None:
    """Returns None unless the text is one decimal or fraction, perhaps with a currency or `%`."""
    if len(text) > _MOST_CHARACTERS:
        return None
    text = " ".join(_DECORATION.sub(" ", plain_notation(text)).split()).removesuffix(".")
    text, is_percentage = _PERCENT.subn("", text)
    sign = -1 if text.startswith("-") else 1
    text = re.sub("^[-+]", "", text).strip()
    if _SPACED_THOUSANDS.fullmatch(text):
        text = text.replace(" ", "")
    if match := _SCIENTIFIC.fullmatch(text):
        scale = Fraction(10) ** int(next(filter(None, match.groups()[1:]), 0))
        value, rounding = _decimal(match[1]) * scale, _rounding(match[1]) * scale
        return Numeral(sign * value, bool(is_percentage), rounding)
    if match := _QUOTIENT.fullmatch(text):
        whole, numerator, denominator = match.groups()[:3] if match[2] else match.groups()[3:]
        if _decimal(denominator):
            value = int(whole or 0) + _decimal(numerator) / _decimal(denominator)
            return Numeral(sign * value, bool(is_percentage), Fraction(0))
    return None
