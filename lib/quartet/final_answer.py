"""Finding the final answer in a solution to a maths problem. Nothing here evaluates the text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quartet.numerals import DECIMAL, POWER_OF_TEN, plain_notation

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z]) ?(?:(\{)|([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
# Before the last line, a `####` with more than a number after it is a heading.
_HASHES = re.compile(
    r"####(?:([^\n#]{1,200})\Z|([ $]{0,4}-?[0-9,./]{1,40}(?<![0-9]\.)) {0,4}(?=\r?\n))"
)
_PHRASE = re.compile(
    r"(?i)(?P<supposed>\b(?:if|whether|suppose|assume|assuming)(?: that)? the (?:\w+ )?)?"
    r"\banswers?(?:(?: to th\w+ \w+)? (?:is|are)\b[*_]*:?|[*_]* ?:|[*_]*(?=\n))[*_]*\s*"
)
_CLAUSE_END = re.compile(
    r"\n|[.!?;](?:\s|\Z)|,? (?:because|since|as|which|so|but|not)\b| \([a-z]{3}"
)

_NUMBER = rf"(?:\\?[$\u20ac\u00a3] ?)?{DECIMAL}(?:{POWER_OF_TEN})?(?: ?\\?%| percent\b)?"
# This matches numbers such as `10 000` and `2,74`.
_CONTINENTAL = r"\$?[0-9]{1,3}(?: [0-9]{3})+(?![0-9]|[,/][0-9])|[0-9]+,[0-9]{1,2}(?![0-9,])"
_TERM = rf"\(?-?(?:{_CONTINENTAL}|[0-9]+ (?=[0-9]+/[0-9]){_NUMBER}|{_NUMBER})"
_FORMULA = (
    r"\$\$(?P<display>(?:[^$]|\\\$){1,2000})\$\$"
    r"|\\\[(?P<brackets>(?s:(?!\\\[).){1,2000}?)\\\]"
    r"|\\\((?P<parentheses>(?:(?!\\\().){1,2000}?)\\\)"
    # The dollars of "$5 and $6" enclose no formula.
    r"|(?<![\\0-9])\$(?![0-9][^$\n]{0,2000}[ (]\$)(?P<inline>(?:\\\$|[^$\n]){1,2000}?)"
    r"(?<!\\)\$(?![0-9])"
)
_VALUE = re.compile(
    rf"(?:{_FORMULA})(?P<percent> ?\\?%)?"
    r"|-?[0-9]{0,9}\\frac\{[^{}]{1,200}\}\{[^{}]{1,200}\}|-?[0-9]{0,9}\\sqrt\{[^{}]{1,200}\}"
    # A minus after a word or a bracket is a hyphen or subtracts.
    rf"|(?<![\w.])(?<![\w)]-)(?!(?<=\))-){_TERM}"
    rf"(?:(?:\)? ?[+*/^\u00d7\u00f7] ?|\)? - |\)?-|:){_TERM})*"
    r"(?:[a-z]\b(?: ?[-+] ?[0-9]*[a-z]?\b(?<! ))+|\u03c0|!(?= ?[-+*/=]))?"
)
_BETWEEN = r"(?:[\s$*]|\\[,; ()\[\]]|\\q?quad|\\text\{|\}|[a-zA-Z](?:_\w)? ?=)*"
_OR = r"(?:or|maybe|perhaps|possibly)\b"
_ALTERNATIVE = re.compile(rf"{_BETWEEN},?{_BETWEEN}(?:{_OR}{_BETWEEN})+")
_LISTING = re.compile(rf"{_BETWEEN}(?:(?:[,;]|and\b|{_OR}){_BETWEEN})*")
_COMMAND = re.compile(r"\\(?:text\w*|math\w+|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(
    r"\b(?!(?:sin|cos|tan|cot|sec|csc|log|exp|sqrt)\b)[^\W\d_]{3,}|\b(?:is|or|it|to|of|so)\b", re.I
)
_BEFORE_RESULT = re.compile(r"(?:(?<!\b[a-zA-Z])(?<!\b[a-zA-Z] )=|\b(?:is|are|equals)\b:?)[\s*]*\Z")
_NO_RETRACTION = re.compile(
    r"(?is)(?:(?!\b(?:wait|actually|no|not|but|mistake|wrong|slip|sorry|instead|correct\w*)\b).)*"
)
_MOST_GAP = 60


@dataclass(frozen=True)
class FinalAnswer:
    # There are several if the text lists solutions, or hedges between them.
    parts: Sequence[str]
    # This is False if the text marks no answer, so that its last value was taken.
    is_marked: bool


@dataclass(frozen=True)
class _Span:
    start: int
    end: int
    text: str


def _boxes(text: str) -> list[_Span]:
    """Returns the outermost boxes. A box that never closes is the last, and has no text."""
    boxes, position = list[_Span](), 0
    while box := _BOX.search(text, position):
        content, position, depth = box[2], box.end(), 1
        while box[1] and (brace := _BRACE.search(text, position)):
            depth, position = depth + {"{": 1, "}": -1}.get(brace[0], 0), brace.end()
            if not depth:
                content = text[box.end() : brace.start()]
                break
        if content is None:
            return [*boxes, _Span(box.start(), len(text), "")]
        if content.strip():
            boxes.append(_Span(box.start(), position, content.strip()))
    return boxes


def _values(text: str) -> list[_Span]:
    """Returns the text's formulas, and the numbers and sums outside them."""
    spans = []
    for match in _VALUE.finditer(text):
        formula = match["display"] or match["brackets"] or match["parentheses"] or match["inline"]
        value = formula + (match["percent"] or "") if formula else match[0]
        if not formula and (unclosed := value.count("(") - value.count(")")) > 0:
            value = value[1:] if value.startswith("(") else value + ")" * unclosed
        spans.append(_Span(match.start(), match.end(), value.strip()))
    return spans


def _run(text: str, spans: Sequence[_Span], joint: re.Pattern[str]) -> list[str]:
    """Returns the first span and those joined to it by `joint` alone. Spans may run backwards."""
    run = list(spans[:1])
    for span in spans[1:]:
        start, end = min(run[-1].end, span.end), max(run[-1].start, span.start)
        if end - start > _MOST_GAP or not joint.fullmatch(text, start, end):
            break
        run.append(span)
    return list(dict.fromkeys(span.text for span in sorted(run, key=lambda span: span.start)))


def _bare(text: str) -> str:
    return text.strip().strip("*_`").strip().removesuffix(".").strip("*_` ")


def _is_expression(text: str) -> bool:
    """Returns whether the text is all mathematics, with no delimiters and no prose."""
    delimited = any(mark in text for mark in ("\n", "$", "\\(", "\\[", ". "))
    return bool(text) and not delimited and not _WORD.search(_COMMAND.sub(" ", text))


def _stated(clause: str, *, in_words: bool) -> list[str]:
    """Returns the answer in a clause such as "3 + 4 = 7 apples" or "$1$ and $2$"."""
    clause = _bare(clause)
    if boxes := _boxes(clause):
        return _run(clause, boxes[::-1], _LISTING)
    if in_words or _is_expression(clause):
        return [clause] if clause else []
    values = _values(clause)
    # Names, such as the `$n$` of "the largest $n$ is 34", and a calculation come before the result.
    results = [
        index
        for index, value in enumerate(values)
        if index and _BEFORE_RESULT.search(clause, values[index - 1].end, value.start)
    ]
    return _run(clause, values[max(results, default=0) :], _LISTING)


def _clause_at(text: str, start: int) -> str:
    """Returns the text from `start` to the end of its clause. A leading formula may span lines."""
    formula = _VALUE.match(text, start)
    end = _CLAUSE_END.search(text, formula.end() if formula else start, start + 2000)
    return text[start : end.start() if end else start + 2000]


def _phrases(text: str, *, in_words: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields what follows each "the answer is" or "Answer:" that states one, the last first."""
    last_value = max((value.start for value in _values(text)), default=-1)
    for phrase in reversed(list(_PHRASE.finditer(text))[-16:]):
        clause = _clause_at(text, phrase.end())
        if phrase["supposed"] or not (parts := _stated(clause, in_words=in_words)):
            continue
        is_calculation = re.search(r"[0-9][^=]*=", clause) is not None
        is_direct = _is_expression(_bare(clause)) or _VALUE.match(_bare(clause))
        # "Answer: First, 3 + 4 = 7" only begins a solution, unless nothing comes after it.
        is_last = last_value < phrase.end() + len(clause) and not _BOX.search(text, 0, phrase.end())
        if in_words or (is_direct and not is_calculation) or is_last:
            yield phrase.start(), parts


def last_boxes(text: str) -> list[str]:
    """Returns the boxes that stand close together at the end, as for a problem in several parts."""
    text = plain_notation(text)
    return _run(text, _boxes(text)[::-1], _NO_RETRACTION)


def marked_answer(text: str, *, in_words: bool = False) -> list[str] | None:
    """Returns the parts of the last answer that the text marks, or None if it marks none."""
    text = plain_notation(text).rstrip()
    candidates: list[tuple[int, list[str]]] = []
    if boxes := _boxes(text):
        parts = _run(text, boxes[::-1], _LISTING) if boxes[-1].text else []
        candidates.append((boxes[-1].start, parts))
    for tag in list(_TAG.finditer(text))[-1:]:
        inner = final_answer(tag[1], in_words=in_words)
        candidates.append((tag.start(), list(inner.parts) if inner else []))
    for hashes in list(_HASHES.finditer(text))[-1:]:
        if parts := _stated(hashes[1] or hashes[2], in_words=in_words):
            candidates.append((hashes.start(), parts))
    # Any words could follow "the answer is", so they do not overrule a box or a tag.
    if not (in_words and candidates) and (phrase := next(_phrases(text, in_words=in_words), None)):
        candidates.append(phrase)
    return max(candidates)[1] if candidates else None


def final_answer(text: str, *, in_words: bool = False) -> FinalAnswer | None:
    r"""Returns the last answer that is marked by `\boxed`, `<answer>`, `####` or "the answer is".

    Without a mark, it is the whole text if that is only an expression, or else the last value.
    With `in_words`, the answer that is looked for is a word or a letter.
    """
    if (parts := marked_answer(text, in_words=in_words)) is not None:
        return FinalAnswer(parts, is_marked=True) if parts else None
    text = plain_notation(text)
    if _is_expression(_bare(text)) or (in_words and not _values(text)):
        return FinalAnswer([_bare(text)], is_marked=False)
    values = _values(text)[::-1]
    is_formula = bool(values) and not text[values[0].end - 1].isdigit()
    parts = _run(text, values, _LISTING if is_formula else _ALTERNATIVE)
    return FinalAnswer(parts, is_marked=False) if parts else None
