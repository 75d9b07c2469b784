"""Telling a reasoning model's answer from the thinking before it."""

import re
from typing import NamedTuple


class _Form(NamedTuple):
    opening: str
    closing: str
    is_markup: bool = True  # A message may hold the tags, and training data may be given them.


# These are the tags around a model's reasoning, each with its usual spacing.
_FORMS = (
    _Form("<think>\n", "\n</think>\n\n"),
    _Form("<thinking>", "</thinking>", is_markup=False),
    _Form("<seed:think>", "</seed:think>"),
    _Form("[THINK]", "[/THINK]"),
    _Form("<|channel>thought\n", "\n<channel|>"),
    # gpt-oss gives its answer in the `final` channel.
    _Form("<|channel|>analysis", "<|channel|>final<|message|>", is_markup=False),
)


def _pattern(tag: str) -> str:
    """Returns a pattern for a tag. An XML tag in backticks is only mentioned, and is no match."""
    if not re.fullmatch(r"</?[\w:]+>", tag := tag.strip()):
        return re.escape(tag)
    return f"{tag}(?!`(?!`))" if tag.startswith("</") else f"(?<!`){tag}"


_OPENING = re.compile("|".join(_pattern(f.opening) for f in _FORMS))
_CLOSING = re.compile("|".join(_pattern(f.closing) for f in _FORMS))
_PROMPT_OPENS = re.compile(rf"(?:{_OPENING.pattern})\s*\Z")

REASONING_FORMS = tuple((form.opening, form.closing) for form in _FORMS if form.is_markup)
# In a message these are markup, even where a tokenizer counts them as special tokens.
REASONING_TAGS = {tag.strip() for form in REASONING_FORMS for tag in form}
REASONING_START = re.compile("|".join(map(re.escape, sorted(REASONING_TAGS))))


def prompt_for_given_text(rendered_prompt: str, response: str) -> str:
    """Returns the prompt for a response from the data, without a reasoning tag it never closes."""
    return rendered_prompt if _CLOSING.search(response) else _PROMPT_OPENS.sub("", rendered_prompt)


def after_reasoning(response: str, rendered_prompt: str = "") -> str | None:
    """Returns the text after the reasoning, or None if the reasoning never ends.

    Some chat templates open the reasoning themselves, which only `rendered_prompt` can show.
    """
    *reasoning, answer = _CLOSING.split(response)
    if not reasoning and _PROMPT_OPENS.search(rendered_prompt[-64:]):
        return None
    if _OPENING.search(answer):
        return None
    return answer.lstrip() if reasoning else answer
