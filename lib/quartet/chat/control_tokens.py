"""Keeping a control token that a message spells out as text, by transformers' markers."""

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
    f"([^\\\\{_START}{_END}]+)".join(re.escape(ascii(own)[1:-1]) for own in (_START, _END))
)
# Enough of the text before a piece for a tokenizer to treat the piece as a continuation.
_CONTEXT_CHARACTERS = 32


def any_of(texts: Iterable[str]) -> str:
    """A pattern, which prefers the longest."""
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"


def unmarked(text: str) -> str:
    return text.translate(_MARKERS) if _START in text or _END in text else text


def unescaped(text: str) -> str:
    """A template may write a value as Python does, which turns the markers into escapes."""
    return _ESCAPED.sub(f"{_START}\\1{_END}", text) if "\\U" in text else text


def without_own_end(response: str, ends: Iterable[str]) -> str:
    """Data for other trainers often has EOS right after a response's last word."""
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
            return {self(key): self(own) for key, own in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self, value))
        return mark_control_tokens(value, self._pattern)


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    return {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}


def text_marker(tokenizer: PreTrainedTokenizerBase, markup: Collection[str] = ()) -> Marker:
    """For a model that has no chat template."""
    return Marker(special_tokens(tokenizer) - REASONING_TAGS - set(markup))


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Without tokens of the tokenizer's own around it. A marked token is encoded as text."""
    if _START not in text and _END not in text:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    try:
        return encode_marked_chat(tokenizer, text)
    except ValueError as error:
        raise BadRow(f"it spells out a control token that cannot stay text ({error})") from None


def framing_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before plain text, and those after it."""
    opening = opening_ids(tokenizer)
    return opening, list(tokenizer.encode("a")[len(opening) + len(encode(tokenizer, "a")) :])


def continuation(
    encode: Callable[[str], list[int]], before: str, text: str
) -> tuple[list[int], bool]:
    """The ids of `text` after those of `before`, and whether the whole would be encoded alike.

    It would not if a token then spanned the two.
    """
    context = encode(before[-_CONTEXT_CHARACTERS:])
    both = encode(before[-_CONTEXT_CHARACTERS:] + text)
    if both[: len(context)] == context:
        return both[len(context) :], True
    return encode(text), False
