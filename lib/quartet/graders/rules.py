"""The names of the built-in rules, and the labels that they accept."""

import json
from typing import Literal

from quartet.errors import BadRow

Rule = Literal["exact", "math", "rouge", "ifeval"]


def accepted_answers(label: object, name: str = "the label") -> list[str]:
    """Returns a label's answers as text, for every rule but `ifeval`. Errors call it `name`."""
    answers = label if isinstance(label, list) else [label]
    if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
        raise BadRow(f"{name} must be text, a number or a list of those, for a rule to check")
    return [answer.strip() if isinstance(answer, str) else json.dumps(answer) for answer in answers]
