"""Markers that make the tokenizer encode a control token within a message as plain text."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from quartet.errors import BadRow
from quartet.pretrained import opening_ids
from quartet.reasoning import REASONING_TAGS

_START, _END = mark_control_tokens("x", re.compile("x")).split("x")
_MARKERS = str.maketrans("", "", _START + _END)
MARKED = f"{_START}[^{_START}{_END}]*{_END}"
_ESCAPED = re.compile(
    f"([^\\\\{_START}{_END}]+)".join(re.escape(ascii(marker)[1:-1]) for marker in (_START, _END))
)
# Given this much of the preceding text, a tokenizer treats a piece as a continuation.
_CONTEXT_CHARACTERS = 32


def any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that matches any of the texts, and prefers the longest."""
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"


def unmarked(text: str) -> str:
    return text.translate(_MARKERS) if _START in text or _END in text else text


def unescaped(text: str) -> str:
    """Restores the markers that a template escaped by writing a value as Python does."""
    return _ESCAPED.sub(f"{_START}\\1{_END}", text) if "\\U" in text else text


def without_own_end(response: str, ends: Iterable[str]) -> str:
    """Removes an end token that directly follows the last word, as other trainers' data has."""
    for end in filter(None, ends):
        text = response.rstrip().removesuffix(end)
        if text != response.rstrip() and text and text == text.rstrip():
            return text
    return response


class Marker:
    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = re.compile(any_of(tokens))

    def __call__(self, value: Any) -> Any:
        """Marks the tokens in any text within `value`, the keys of objects included."""
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self, value))
        return mark_control_tokens(value, self._pattern)


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    return {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}


def text_marker(tokenizer: PreTrainedTokenizerBase, markup: Collection[str] = ()) -> Marker:
    return Marker(special_tokens(tokenizer) - REASONING_TAGS - set(markup))


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Tokenises without adding special tokens. A marked control token is encoded as text."""
    if _START not in text and _END not in text:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    try:
        return encode_marked_chat(tokenizer, text)
    except ValueError as error:
        raise BadRow(f"it spells out a control token that cannot stay text ({error})") from None


def framing_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the tokenizer puts before plain text, and those after it."""
    opening = opening_ids(tokenizer)
    return opening, list(tokenizer.encode("a")[len(opening) + len(encode(tokenizer, "a")) :])


def continuation(
    encode: Callable[[str], list[int]], before: str, text: str
) -> tuple[list[int], bool]:
    """Returns the ids of `text` when it follows `before`, and whether the join is clean.

    The join is not clean if one token would span both texts when they are encoded together.
    """
    context = encode(before[-_CONTEXT_CHARACTERS:])
    both = encode(before[-_CONTEXT_CHARACTERS:] + text)
    if both[: len(context)] == context:
        return both[len(context) :], True
    return encode(text), False
