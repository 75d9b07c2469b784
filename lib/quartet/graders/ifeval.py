"""IFEval's 25 kinds of instruction (arXiv 2311.07911), checked without a network.

Published checkers download a sentence model on import. These use NLTK's rules without one.
"""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from quartet.errors import BadRow

Check = Callable[..., bool]
_RELATIONS = ("less than", "at least")
_ABBREVIATIONS = "mr mrs ms dr prof st jr sr vs inc co ltd e.g i.e u.s u.k a.m p.m p.s p.p.s"


def _holds(count: int, relation: str, limit: int) -> bool:
    return count < limit if relation == _RELATIONS[0] else count >= limit


@functools.cache
def _languages() -> Any:
    from langdetect import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)
    return factory


def _is_in(text: str, language: str) -> bool:
    """Returns whether the text is in the language. Text without letters passes, as in the paper."""
    from langdetect import LangDetectException

    (detector := _languages().create()).append(text)
    try:
        return bool(detector.detect() == language)
    except LangDetectException:
        return True


def _sentences(text: str) -> list[str]:
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    (parameters := PunktParameters()).abbrev_types = set(_ABBREVIATIONS.split())
    return list(PunktSentenceTokenizer(parameters).tokenize(text))


def _capital_words(text: str, capital_relation: str, capital_frequency: int) -> bool:
    from nltk.tokenize import NLTKWordTokenizer

    words = (word for part in _sentences(text) for word in NLTKWordTokenizer().tokenize(part))
    return _holds(sum(map(str.isupper, words)), capital_relation, capital_frequency)


def _parts(text: str, divider: str) -> list[str]:
    """Splits the text, and returns no parts at all if one in the middle is empty."""
    parts = [part.strip() for part in text.split(divider)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?i:json)?|```\Z", "", text.strip()))
    except (ValueError, RecursionError):
        return False
    return True


def _opens_paragraph(text: str, first_word: str, num_paragraphs: int, nth_paragraph: int) -> bool:
    paragraphs = [paragraph.strip() for paragraph in text.split("\n\n")]
    if not nth_paragraph <= sum(map(bool, paragraphs)) == num_paragraphs:
        return False
    opening = re.split(r"""[\s.,?!'"]""", paragraphs[nth_paragraph - 1].lstrip("'\""), maxsplit=1)
    return opening[0].lower() == first_word.lower()


def _highlights(text: str, num_highlights: int) -> bool:
    spans = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _has_title(text: str) -> bool:
    inner = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in inner)


def _postscript(text: str, postscript_marker: str) -> bool:
    marker = re.escape(postscript_marker.strip().lower())
    return bool(re.search(re.sub(r"\\\.(?=.)", r"\\.\\s?", marker), text.lower()))


def _count(text: str, word: str, edge: str = "") -> int:
    return len(re.findall(edge + re.escape(word.strip()) + edge, text, re.IGNORECASE))


_ANSWERS = [f"My answer is {word}." for word in ("yes", "no", "maybe")]
# Each check takes the response, and the instruction's arguments under their names in the data.
CHECKS: dict[str, Check] = {
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": lambda t: t.isupper() and _is_in(t, "en"),
    "change_case:english_lowercase": lambda t: t.islower() and _is_in(t, "en"),
    "combination:repeat_prompt": lambda t, prompt_to_repeat: (
        t.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "combination:two_responses": lambda t: len(pair := _parts(t, "******")) == len(set(pair)) == 2,
    "detectable_content:number_placeholders": lambda t, num_placeholders: (
        len(re.findall(r"\[[^][\n]*]", t)) >= num_placeholders
    ),
    "detectable_content:postscript": _postscript,
    "detectable_format:constrained_response": lambda t: any(answer in t for answer in _ANSWERS),
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": lambda t, section_spliter, num_sections: (
        len(re.findall(re.escape(section_spliter.strip()) + r"\s?\d+", t)) >= num_sections
    ),
    "detectable_format:number_bullet_lists": lambda t, num_bullets: (
        len(re.findall(r"(?m)^[^\S\n]*(?:-|\*[^*])", t)) == num_bullets
    ),
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:title": _has_title,
    "keywords:existence": lambda t, keywords: all(_count(t, word) for word in keywords),
    "keywords:forbidden_words": lambda t, forbidden_words: (
        not any(_count(t, word, r"\b") for word in forbidden_words)
    ),
    "keywords:frequency": lambda t, relation, keyword, frequency: _holds(
        _count(t, keyword), relation, frequency
    ),
    "keywords:letter_frequency": lambda t, let_relation, letter, let_frequency: _holds(
        _count(t, letter), let_relation, let_frequency
    ),
    "language:response_language": _is_in,
    "length_constraints:nth_paragraph_first_word": _opens_paragraph,
    "length_constraints:number_paragraphs": lambda t, num_paragraphs: (
        len(_parts(t, "***")) == num_paragraphs
    ),
    "length_constraints:number_sentences": lambda t, relation, num_sentences: _holds(
        len(_sentences(t)), relation, num_sentences
    ),
    "length_constraints:number_words": lambda t, relation, num_words: _holds(
        len(re.findall(r"\w+", t)), relation, num_words
    ),
    "punctuation:no_comma": lambda t: "," not in t,
    "startend:end_checker": lambda t, end_phrase: (
        t.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda t: len(bare := t.strip()) > 1 and bare[0] == bare[-1] == '"',
}


def _is_sound(name: str, value: object) -> bool:
    if name.endswith("relation"):
        return value in _RELATIONS
    if name in ("keywords", "forbidden_words"):
        return isinstance(value, list) and all(isinstance(word, str) for word in value)
    if name.startswith(("num_", "nth_")) or name.endswith("frequency"):
        return isinstance(value, int) and value >= (1 if name.startswith("nth_") else 0)
    return isinstance(value, str) and bool(value.strip())


def instructions(label: object) -> list[Callable[[str], bool]]:
    """Returns a check for each instruction in a label's `instruction_id_list` and `kwargs`."""
    if not (find_spec("langdetect") and find_spec("nltk")):
        raise BadRow("IFEval needs Quartet's `ifeval` extra")
    fields = label if isinstance(label, Mapping) else {}
    kinds, arguments = fields.get("instruction_id_list"), fields.get("kwargs")
    if not (
        isinstance(kinds, list) and isinstance(arguments, list) and 0 < len(kinds) == len(arguments)
    ):
        raise BadRow("IFEval needs the lists instruction_id_list and kwargs, of one length")
    checks: list[Callable[[str], bool]] = []
    for kind, given in zip(kinds, arguments, strict=True):
        if not (isinstance(kind, str) and kind in CHECKS and isinstance(given, Mapping)):
            raise BadRow(f"IFEval has no instruction {kind!r:.60} with {given!r:.60}")
        names = list(inspect.signature(CHECKS[kind]).parameters)[1:]
        if wrong := [name for name in names if not _is_sound(name, given.get(name))]:
            raise BadRow(f"{kind} cannot have {given.get(wrong[0])!r:.60} as {wrong[0]}")
        checks.append(functools.partial(CHECKS[kind], **{name: given[name] for name in names}))
    return checks


def grade(checks: Sequence[Callable[[str], bool]], response: str) -> dict[str, float]:
    """Returns IFEval's metrics. A loose check may drop the first and last lines and asterisks."""
    lines = response.split("\n")
    cuts = [response, *("\n".join(cut).strip() for cut in (lines[1:], lines[:-1], lines[1:-1]))]
    loose = list(dict.fromkeys([*cuts, *(cut.replace("*", "") for cut in cuts)]))
    metrics = {}
    for name, forms in (("strict", [response]), ("loose", loose)):
        followed = [any(check(form) for form in forms if form.strip()) for check in checks]
        metrics[f"prompt_{name}"] = float(all(followed))
        metrics[f"instruction_{name}"] = sum(followed) / len(followed)
    return metrics
