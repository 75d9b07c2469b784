"""Telling a reasoning model's answer from the thinking before it."""

import re

_TAGS = "think|thinking|seed:think"
# A tag in backticks is only mentioned.
# The last form in each is that of gpt-oss, whose answer is its `final` channel.
_OPENING = re.compile(rf"(?<!`)<(?:{_TAGS})>|\[THINK]|<\|channel\|>analysis")
_CLOSING = re.compile(rf"</(?:{_TAGS})>(?!`(?!`))|\[/THINK]|<\|channel\|>final<\|message\|>")
_PROMPT_OPENS = re.compile(rf"(?:{_OPENING.pattern})\s*\Z")

# The tags around reasoning that is written within an answer, each with the usual spacing.
REASONING_FORMS = (
    ("<think>\n", "\n</think>\n\n"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
)
# In a message these are markup, even where a tokenizer counts them as special tokens.
REASONING_TAGS = {tag.strip() for form in REASONING_FORMS for tag in form}
REASONING_START = re.compile("|".join(map(re.escape, sorted(REASONING_TAGS))))


def prompt_for_given_text(rendered_prompt: str, response: str) -> str:
    """The prompt for a response that was not sampled after it, and may hold no reasoning at all."""
    return rendered_prompt if _CLOSING.search(response) else _PROMPT_OPENS.sub("", rendered_prompt)


def after_reasoning(response: str, rendered_prompt: str = "") -> str | None:
    """The text after the reasoning, or None if the reasoning never ends.

    Some chat templates open the reasoning themselves, which only `rendered_prompt` can show.
    """
    *reasoning, answer = _CLOSING.split(response)
    if not reasoning and _PROMPT_OPENS.search(rendered_prompt[-64:]):
        return None
    if _OPENING.search(answer):
        return None
    return answer.lstrip() if reasoning else answer
