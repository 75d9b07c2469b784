"""The `math` rule's scoring function. It runs in worker processes, as a user's function does."""

import logging
import resource
from collections.abc import Sequence
from typing import Any

from quartet.final_answer import final_answer, last_boxes, marked_answer
from quartet.numerals import plain_notation
from quartet.reasoning import after_reasoning
from quartet_reward.math_equality import is_equal, is_in_words, parse_label

_MEMORY_BYTES = 2 << 30


def _with_nearby_boxes(text: str, parts: Sequence[str]) -> Sequence[str]:
    """Adds the boxes just before a boxed answer, which may hold a problem's other results."""
    boxes = last_boxes(text)
    return boxes if boxes[-len(parts) :] == parts else parts


def _expected(label: str) -> str:
    """Returns the label's answer. A label is an answer, or a whole solution that marks one."""
    is_solution = any(mark in label for mark in ("\\boxed", "\\fbox", "####", "<answer>"))
    parts = marked_answer(label) if is_solution else None
    return ", ".join(_with_nearby_boxes(label, parts)) if parts else plain_notation(label).strip()


def is_correct(response: str, label: str) -> bool:
    """Returns whether the final answer of `response`, which holds no reasoning, is the label's."""
    expected = _expected(label)
    parse_label(expected)
    if not (answer := final_answer(response, in_words=is_in_words(expected))):
        return False
    # Several parts are right as one answer in several forms, or as all the label's solutions.
    if all(is_equal(expected, part) for part in answer.parts):
        return True
    lists = (answer.parts, _with_nearby_boxes(response, answer.parts))
    return any(len(parts) > 1 and is_equal(expected, ", ".join(parts)) for parts in lists)


def math(prompt: str, response: str, label: Any, rendered_prompt: str) -> float:
    """Returns 1 if the response gives any of the accepted answers that `label` lists, or else 0."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    answer = after_reasoning(response, rendered_prompt) or ""
    return float(any(is_correct(answer, accepted) for accepted in label))


# math-verify warns that its own time limits are off; the worker has one.
logging.getLogger("math_verify").setLevel(logging.ERROR)
# The parser builds its tables on first use, which should not count against a sample's time.
is_correct(r"\boxed{x + 1}", "1 + x")
