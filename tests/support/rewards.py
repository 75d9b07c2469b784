"""Scoring functions, well and badly behaved."""

import json
import time
from pathlib import Path


def letters(prompt, response, label):
    return sum("a" <= character <= "z" for character in response) / 8


def constant(prompt, response, label):
    return 0.1


def raises(prompt, response, label):
    raise KeyError("no such answer")


def not_a_number(prompt, response, label):
    return float("nan")


def hangs(prompt, response, label):
    time.sleep(3)
    return 1


def flaky(prompt, response, label):
    """Fails once. The label is a path that marks the failure."""
    try:
        Path(label).touch(exist_ok=False)
    except FileExistsError:
        return 1
    raise ConnectionError("try again")


async def echo(prompt, response, label, messages):
    """Reports what it was given, as the name of a detail."""
    return {"reward": 1, json.dumps([prompt, label, messages]): 1}


def picky(prompt, response, label):
    if "e" in response:
        raise ValueError("not that letter")
    return len(response)


def parity(prompt, response, label):
    """Equal throughout the groups of rows whose label is 0."""
    return label and sum(map(ord, response))


def slow(prompt, response, label):
    time.sleep(1)
    return len(response)


def quoting(prompt, response, label):
    """Its errors hold the prompt's text."""
    if "abacus" in prompt and len(response) % 2:
        raise ValueError(prompt)
    return len(response)


def asked(prompt, response, label, messages):
    return (prompt, len(messages)) == ("?", 1)


def moody(prompt, response, label):
    """`letters`, after as many seconds as the file `label` says. If that is below 0, it fails."""
    seconds = float(Path(label).read_text() or 0)
    if seconds < 0:
        raise ConnectionError("not now")
    time.sleep(seconds)
    return letters(prompt, response, label)


def one_letter(prompt, response, label):
    return response.count("e") / 16


def variety(prompt, response, label):
    return len(set(response)) / max(1, len(response))


def names_colour(prompt, response, label):
    """Any of many tokens will do, so that a random model finds one."""
    return float(len(response) == 1 and response.isalpha() and response.isupper() == (label == "a"))
