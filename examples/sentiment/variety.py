import re


def variety(prompt: str, response: str, label: object) -> float:
    """The share of its words that are not repeats. It is watched, and never trained on."""
    words = re.findall(r"\w+", response.lower())
    return len(set(words)) / max(1, len(words))
